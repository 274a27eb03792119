# The chart's values on the local cluster.
image: {registry: thimble.local, pullPolicy: Never}
gateway:
  service: {type: NodePort}
defaultTemplate:
  spec:
    image: testbed.local/python:1
    # The make-believe internet of `hack/cluster world`, and the design's example range.
    egressOnRequest:
      - {cidrs: [203.0.113.0/24], names: ["*.test", db.example.com]}
      - {hosts: ["*.test", "*.example.com"]}
