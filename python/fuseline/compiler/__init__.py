"""From an exported model to a flat program. `pipeline.py` names the stages."""
