"""The async client. make_sync.py generates the sync client from every module here but `runtime`."""
