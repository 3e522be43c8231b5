"""Exact geometry for hypothesis classes: points, packed sets, arrangements and scans."""
