# docs/development.md lists the repository variables and secrets that this reads.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v[0-9]+.[0-9]+.[0-9]+*"]

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        targets: [lint unit, e2e]
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      # The runner has kind, but the end-to-end tests need the testbed.
      THIMBLE_CLUSTER: testbed
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - run: rustup toolchain install 1.95 --profile minimal --component clippy,rustfmt && rustup default 1.95
      - run: sudo -E env "PATH=$PATH" hack/install checks
      # The services' tests start a daemon in a user namespace.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: sudo -E env "PATH=$PATH" make ${{ matrix.targets }}

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: docker build -t thimble . && docker run --rm thimble --version

  publish:
    needs: [test, image]
    if: github.ref_type == 'tag' && vars.REGISTRY != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: read
      packages: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
      PREFIX: ${{ vars.REGISTRY }}/${{ vars.REGISTRY_PATH || github.repository_owner }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version of the code and the chart
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -qxF "version = \"$version\"" Cargo.toml
          grep -qxF "version: $version" charts/thimble/Chart.yaml
          grep -qxF "appVersion: $version" charts/thimble/Chart.yaml
      - uses: docker/setup-buildx-action@v3
      - uses: azure/setup-helm@v4
      - name: Log in
        env:
          USERNAME: ${{ vars.REGISTRY_USERNAME || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "$REGISTRY" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
          helm registry login "$REGISTRY" --username "$USERNAME" --password-stdin <<<"$PASSWORD"
      - name: Publish the image
        run: docker buildx build --platform linux/amd64,linux/arm64 --push -t "${PREFIX,,}/thimble:${GITHUB_REF_NAME#v}" .
      - name: Publish the chart, pointing at that image
        run: |
          sed -i "s|^  registry: .*|  registry: ${PREFIX,,}|" charts/thimble/values.yaml
          helm package charts/thimble
          helm push "thimble-${GITHUB_REF_NAME#v}.tgz" "oci://${PREFIX,,}/charts"
