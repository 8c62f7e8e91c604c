"""The processes in which users' rewards, tools, environments and agents run."""
