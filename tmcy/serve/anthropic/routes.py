"""The routes."""

from tmcy.serve.anthropic.exchange import MessagesExchange
from tmcy.serve.anthropic.schema import CountRequest, MessagesRequest
from tmcy.serve.core.reply import Reply
from tmcy.serve.core.routing import JsonRoutes
from tmcy.serve.core.service import Service
from tmcy.serve.core.wire import Json

PREFIX = "/v1/messages"


def add_routes(routes: JsonRoutes, service: Service) -> None:
    @routes.post(PREFIX)
    def create_message(request: MessagesRequest) -> Reply:
        return Reply(MessagesExchange(request, service))

    @routes.post(f"{PREFIX}/count_tokens")
    def count_message_tokens(request: CountRequest) -> Json:
        service.resolve_model(request.model)
        return {"input_tokens": len(service.encode(request.chat()))}
