"""The search: Optuna proposes, XGBoost ranks, and the loop spends the budget. No TVM here."""
