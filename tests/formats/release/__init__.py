"""Checks against a real earlier release, which `make release-test` builds from the repository's history."""
