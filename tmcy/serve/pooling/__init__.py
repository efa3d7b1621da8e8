"""Embeddings, reranking, classes and rewards, as OpenAI, Cohere, vLLM and LMDeploy spell them."""
