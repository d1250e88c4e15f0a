# Publishes the site on GitHub Pages, and puts the notebooks that Colab opens on the branch gh-pages.
# Once, in the repository's settings under Pages, choose "GitHub Actions" as the source.
name: Site

on:
  push:
    branches: [main]
  workflow_dispatch:

concurrency:
  group: site
  cancel-in-progress: false

jobs:
  build:
    if: github.ref == 'refs/heads/main'
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install -c constraints.txt -r requirements-ci.txt --editable ".[site]"
      # The build itself finds out which of these pictures are still right.
      - uses: actions/cache@v4
        with:
          path: site/_explorers
          key: explorers-${{ github.sha }}
          restore-keys: explorers-
      - run: sphinx-build -W -c docs -d build/doctrees . site
      - uses: actions/upload-pages-artifact@v3
        with:
          path: site
      # One commit with no parent, so that old pictures do not pile up in the repository.
      - name: Replace Colab's notebooks on the branch gh-pages
        run: |
          git config user.name "github-actions[bot]"
          git config user.email "github-actions[bot]@users.noreply.github.com"
          export GIT_INDEX_FILE="$RUNNER_TEMP/site-index"
          git --work-tree site add --force colab
          commit=$(git commit-tree "$(git write-tree)" -m "Build the site from $GITHUB_SHA")
          git push --force origin "$commit:refs/heads/gh-pages"

  deploy:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deployment.outputs.page_url }}
    steps:
      - id: deployment
        uses: actions/deploy-pages@v4
