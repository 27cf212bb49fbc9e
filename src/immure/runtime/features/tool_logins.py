from immure.runtime.features.index_credentials import IndexCredentials as ToolLogins

__all__ = ["ToolLogins"]
