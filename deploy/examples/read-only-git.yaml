# Sandboxes of this template can clone and fetch an organization's private repositories. They cannot push, and never
# see the token: the egress proxy adds it to each request that a rule allows.
#
#   kubectl -n thimble-sandboxes create secret generic git-token --from-literal=token=TOKEN
#
# For a token of each tenant's own, write `secret: "git-token-{tenant}"`. For one that the backend sets for each session
# with SetCredential, write `slot: git`.
apiVersion: thimble.dev/v1alpha1
kind: SandboxTemplate
metadata:
  name: read-only-git
  namespace: thimble-sandboxes
spec:
  image: python:3.13
  policy: coding
  egress:
    # A clone POSTs too, so it is the path that stops a push, which needs git-receive-pack.
    - hosts: [git.example.com]
      ports: [443]
      methods: [GET, POST]
      paths: [/acme/*/info/refs, /acme/*/git-upload-pack]
      credential: {secret: git-token, scheme: basic, username: x-access-token}
