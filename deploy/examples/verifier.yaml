# Checks an agent's work in a sandbox of its own: files go in, one test command runs, and the session soon ends.
# The tests are still the project's code, which can do whatever the pod can. So the pod is small and has no network.
apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata:
  name: verifier
  namespace: thimble-sandboxes
spec:
  default: deny
  shell: forbid
  rules:
    - name: tests
      verdict: allow
      match: [python -m pytest -q]
  files:
    - {verdict: allow, operations: [read, write], paths: ["/workspace/**", "/tmp/**"]}
  limits:
    timeout: 5m
    maxTimeout: 5m
    concurrency: 1
  examples:
    allow: [python -m pytest -q]
    deny: [python -m pytest -q -k easy, python -m pytest -q || true, ls]
---
apiVersion: thimble.dev/v1alpha1
kind: SandboxTemplate
metadata:
  name: verifier
  namespace: thimble-sandboxes
spec:
  # Any image with Python and pytest.
  image: registry.example.com/python-pytest:1
  policy: verifier
  warm: 1
  ttl: 15m
  maxTtl: 15m
  resources: {cpu: "1", memory: 512Mi, disk: 1Gi, processes: 128}
  egress: []
