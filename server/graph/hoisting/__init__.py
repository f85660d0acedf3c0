"""Rewrites a program so that what depends only on a request's shared inputs runs once for the request.

`dependence` finds those values, and `rewrite` computes them on a batch that has one sample for each request. That is
sound wherever the proof of sample_axis has shown that samples stay apart. docs/design.md has the idea.
"""
