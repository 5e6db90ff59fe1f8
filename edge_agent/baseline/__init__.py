"""The conversations that are normal at one site, and the asset inventory. docs/detection.md describes them."""
