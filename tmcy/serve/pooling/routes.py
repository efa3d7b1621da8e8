"""The routes."""

from tmcy.serve.core.reply import Reply
from tmcy.serve.core.routing import JsonRoutes
from tmcy.serve.core.service import Service
from tmcy.serve.pooling.exchange import ClassifyExchange, EmbeddingExchange, RerankExchange, RewardExchange
from tmcy.serve.pooling.schema import EmbeddingRequest, InputsRequest, PoolingRequest, RerankRequest


def add_routes(routes: JsonRoutes, service: Service) -> None:
    @routes.post("/v1/embeddings")
    def create_embeddings(request: EmbeddingRequest) -> Reply:
        return Reply(EmbeddingExchange(request, service))

    @routes.post("/v1/rerank")
    @routes.post("/v2/rerank")
    @routes.post("/rerank")
    def rerank(request: RerankRequest) -> Reply:
        return Reply(RerankExchange(request, service))

    @routes.post("/pooling")
    def pool(request: PoolingRequest) -> Reply:
        return Reply(RewardExchange(request, service))

    @routes.post("/classify")
    def classify(request: InputsRequest) -> Reply:
        return Reply(ClassifyExchange(request, service))
