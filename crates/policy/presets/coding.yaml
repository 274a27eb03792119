apiVersion: thimble.dev/v1alpha1
kind: CommandPolicy
metadata: {name: coding}
spec:
  default: ask
  rules:
    - {name: look, verdict: allow, match: ["ls ...", "cat ...", "echo ...", "true"]}
    - {name: push, verdict: deny, match: ["git push ..."]}
