"""The routes that trainers use, as LMDeploy and vLLM spell them: token ids, scores, sleep and weight updates."""
