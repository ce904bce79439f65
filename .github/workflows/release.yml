# Publishes a tag such as v0.1.0: the archives on its release page, and the images and the chart under
# the repository variable REGISTRY (HOST/OWNER), with the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  ci:
    uses: ./.github/workflows/ci.yml

  publish:
    needs: ci
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Check the tag and the settings
        run: |
          grep --line-regexp --fixed-strings "version: ${GITHUB_REF_NAME#v}" deploy/chart/Chart.yaml
          : "${REGISTRY:?Set the repository variable REGISTRY}"
          echo "VERSION=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
          echo "$(tools/toolchain/install deploy)/bin" >>"$GITHUB_PATH"

      - name: Build
        run: |
          build() {
            tools/bazel build "${@:2}" //deploy:archive
            cp bazel-bin/deploy/sheaf.tar.gz "dist/$1-$VERSION-linux-x86_64.tar.gz"
            docker build --file deploy/Dockerfile --tag "$REGISTRY/$1:$VERSION" bazel-bin/deploy
            docker run --rm "$REGISTRY/$1:$VERSION" --version
          }
          mkdir dist
          build sheaf-cpu --config=cpu
          build sheaf --config=release
          sed --in-place "s|^  registry: .*|  registry: $REGISTRY|" deploy/chart/values.yaml
          helm package deploy/chart --destination dist
          deploy/render-manifests >dist/manifests.yaml

      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          login=("${REGISTRY%%/*}" --username "$REGISTRY_USER" --password-stdin)
          docker login "${login[@]}" <<<"$REGISTRY_PASSWORD"
          helm registry login "${login[@]}" <<<"$REGISTRY_PASSWORD"
          docker push "$REGISTRY/sheaf-cpu:$VERSION"
          docker push "$REGISTRY/sheaf:$VERSION"
          helm push "dist/sheaf-$VERSION.tgz" "oci://$REGISTRY/charts"
          gh release create "$GITHUB_REF_NAME" --notes-file CHANGELOG.md dist/* deploy/make-secrets
