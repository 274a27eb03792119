version: v2
modules:
  - path: proto
lint:
  use: [STANDARD]
  # A command is one message however it is started, and so is its result.
  except: [RPC_REQUEST_RESPONSE_UNIQUE, RPC_REQUEST_STANDARD_NAME, RPC_RESPONSE_STANDARD_NAME]
