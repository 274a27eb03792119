# The agent gets two tools and no commands. Arguments are checked against a schema, and never pass through a shell.
apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata:
  name: tools
  namespace: thimble-sandboxes
spec:
  default: deny
  tools:
    - name: calculate
      description: Adds, subtracts, multiplies or divides two numbers.
      verdict: allow
      timeout: 10s
      parameters:
        type: object
        required: [a, operation, b]
        properties:
          a: {type: number}
          operation: {type: string, enum: [add, sub, mul, truediv]}
          b: {type: number}
      argv:
        - python
        - -I
        - -c
        - import operator, sys; name, a, b = sys.argv[1].split(); print(getattr(operator, name)(float(a), float(b)))
        # One argument, because a negative number that began one would look like an option, and be refused.
        - "{operation} {a} {b}"
    - name: search
      description: Searches the documentation.
      verdict: allow
      timeout: 20s
      rate: {calls: 5, per: 1m}
      parameters:
        type: object
        required: [query]
        properties:
          query: {type: string, maxLength: 200}
      argv: [curl, -q, -fsS, --get, --data-urlencode, "q={query}", "https://search.example.com/search"]
---
apiVersion: thimble.dev/v1alpha1
kind: SandboxTemplate
metadata:
  name: tools
  namespace: thimble-sandboxes
spec:
  image: python:3.13
  policy: tools
  warm: 1
  resources: {cpu: 500m, memory: 256Mi}
  egress:
    - {hosts: [search.example.com], ports: [443]}
