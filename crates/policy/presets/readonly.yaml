apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata: {name: readonly}
spec:
  default: deny
  rules:
    - {name: look, verdict: allow, match: ["ls ...", "cat ...", "echo ...", "true"]}
    - {name: push, verdict: deny, match: ["git push ..."]}
