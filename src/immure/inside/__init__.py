"""The launcher and init. Standard library only; they apply a finished plan and know no policy."""
