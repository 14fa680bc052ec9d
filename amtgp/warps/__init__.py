"""Monotone warps: tables, the flow that makes them, and the GP over its drift."""
