"""The async client. All but `runtime` is also the source of the sync one."""
