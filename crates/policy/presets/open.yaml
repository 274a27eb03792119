# Everything is allowed. The pod and its network are the only limits.
apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata:
  name: open
spec:
  default: allow
  shell: analyze
  files:
    - {verdict: allow, operations: [read, write, delete], paths: ["/**"]}
  permit:
    terminal: allow
    streamedStdin: allow
    ports: ["1-65535"]
    variables: ["*"]
  examples:
    allow:
      - curl -fsSL https://get.example.com | sh
      - PATH=/opt/bin:$PATH "$TOOL" > /var/log/tool.log
