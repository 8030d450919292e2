"""The search: a pool proposes, a cost model ranks, and the loop spends the budget. No TVM here."""
