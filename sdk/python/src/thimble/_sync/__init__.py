"""The sync client. All but `runtime` is generated from the async one."""
