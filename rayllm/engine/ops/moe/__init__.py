"""Mixture of experts: route, dispatch, grouped GEMM, combine."""
