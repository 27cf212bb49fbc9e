"""The public Python API: `Task` and `Sandbox`, blocking and for asyncio."""
