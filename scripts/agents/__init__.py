"""Real coding agents and SDKs against a scripted model: `python -m scripts.agents`."""
