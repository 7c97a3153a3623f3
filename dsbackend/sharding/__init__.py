"""Which rank holds which part of which tensor. It is plain data without torch, so the tool and the planner share it."""
