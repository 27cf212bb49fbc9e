"""The Python API's operations over a task's socket, for `Sandbox.connect`. `service.py` is the supervisor's end."""
