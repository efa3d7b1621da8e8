"""The routes."""

from tmcy.serve.core.reply import Reply
from tmcy.serve.core.routing import JsonRoutes
from tmcy.serve.core.service import Service
from tmcy.serve.core.wire import Json
from tmcy.serve.responses.exchange import ResponsesExchange
from tmcy.serve.responses.schema import InputRequest, ResponsesRequest


def add_routes(routes: JsonRoutes, service: Service) -> None:
    @routes.post("/v1/responses")
    def create_response(request: ResponsesRequest) -> Reply:
        return Reply(ResponsesExchange(request, service))

    @routes.post("/v1/responses/input_tokens")
    def count_input_tokens(request: InputRequest) -> Json:
        service.resolve_model(request.model)
        return {"object": "response.input_tokens", "input_tokens": len(service.encode(request.chat()))}
