"""LMDeploy's /generate, /get_ppl and /abort_request."""

from collections.abc import Sequence

from pydantic import StrictStr

from tmcy.core.generation_config import GenerationConfig
from tmcy.pipeline import Response
from tmcy.pipeline.job import Job
from tmcy.serve.core.errors import ApiError
from tmcy.serve.core.exchange import GenerationExchange
from tmcy.serve.core.reply import Reply
from tmcy.serve.core.routing import JsonRoutes
from tmcy.serve.core.schema import Body, Count, EngineBody, GenerationBody, TokenIds
from tmcy.serve.core.service import Service
from tmcy.serve.core.wire import LEAST_LOGPROB, Json, encode_json, ranked


class GenerateRequest(GenerationBody):
    prompt: str | None = None
    input_ids: TokenIds | None = None
    max_tokens: Count = 128
    response_format: Json | None = None
    return_logprob: bool = False
    top_logprobs_num: Count = 0
    logprob_start_len: int = -1

    def count_ids(self) -> int:
        return len(self.input_ids or ())


class PplRequest(EngineBody):
    input: StrictStr | TokenIds

    def count_ids(self) -> int:
        return 0 if isinstance(self.input, str) else len(self.input)


class AbortRequest(Body):
    session_id: int | None = None
    abort_all: bool = False

    # These only describe the request.
    finished_reason: Json | None = None
    abort_message: str | None = None


class GenerateExchange(GenerationExchange):
    request: GenerateRequest

    def jobs(self) -> list[Job]:
        request, scores_input = self.request, self.request.logprob_start_len >= 0
        prompt = request.prompt if request.input_ids is None else request.input_ids
        if prompt is None or None not in (request.prompt, request.input_ids):
            raise ValueError("give exactly one of prompt and input_ids")
        if (request.top_logprobs_num or scores_input) and not request.return_logprob:
            raise ValueError("top_logprobs_num and logprob_start_len need return_logprob to be true")
        config = request.generation_config(
            self.service.defaults,
            max_new_tokens=request.max_tokens,
            response_format=request.response_format,
            logprobs=request.top_logprobs_num if request.return_logprob else None,
            prompt_logprobs=request.top_logprobs_num if scores_input else None,
            logprob_start_len=request.logprob_start_len,
        )
        self._job = self.service.text_job(prompt, config)
        return [self._job]

    def body(self, finished: Sequence[Response]) -> str:
        [piece], start = finished, self.request.logprob_start_len
        meta = {
            "prompt_tokens": piece.input_token_len,
            "completion_tokens": piece.generate_token_len,
            "finish_reason": piece.finish_reason and {"type": piece.finish_reason},
            **self._scores("output", piece.token_ids, piece.logprobs),
        }
        if piece.prompt_logprobs is not None:
            meta |= self._scores("input", self._job.input_ids[start + 1 :], piece.prompt_logprobs)
        if piece.finish_reason:
            meta |= {"cached_tokens": piece.cached_tokens, "weight_version": piece.weight_version}
        return encode_json({"text": piece.text, "output_ids": piece.token_ids, "meta_info": meta})

    def _scores(self, side: str, ids: list[int], logprobs: list[dict[int, float]] | None) -> Json:
        """Each score is a pair: the logprob, and then the id."""
        if logprobs is None:
            return {f"{side}_token_logprobs": None}
        own = [(max(scores[token], LEAST_LOGPROB), token) for token, scores in zip(ids, logprobs, strict=False)]
        if not (count := self.request.top_logprobs_num):
            return {f"{side}_token_logprobs": own}
        top = [[(value, token) for token, value in ranked(scores)[:count]] for scores in logprobs]
        return {f"{side}_token_logprobs": own, f"{side}_top_logprobs": top}


class PplExchange(GenerationExchange):
    request: PplRequest

    def jobs(self) -> list[Job]:
        return [self.service.text_job(self.request.input, GenerationConfig(max_new_tokens=0, return_ppl=True))]

    def body(self, finished: Sequence[Response]) -> str:
        [scored] = finished
        if scored.ppl is None:
            raise ApiError(503, "the request was aborted", "aborted")
        return encode_json({"ppl": scored.ppl, "weight_version": scored.weight_version})


def add_routes(routes: JsonRoutes, service: Service) -> None:
    @routes.post("/generate")
    def generate(request: GenerateRequest) -> Reply:
        return Reply(GenerateExchange(request, service))

    @routes.post("/get_ppl")
    def get_ppl(request: PplRequest) -> Reply:
        return Reply(PplExchange(request, service))

    @routes.post("/abort_request")
    def abort_request(request: AbortRequest) -> Json:
        if request.abort_all:
            if not (service.settings.allow_abort_all or service.settings.allow_training):
                raise ApiError(403, "start the server with --enable-abort-handling to allow abort_all", "disabled")
            return {"aborted": service.admission.abort(None)}
        if request.session_id in (None, -1):  # -1 is LMDeploy's "no session"
            raise ValueError("give the session_id that the request gave, or abort_all")
        return {"aborted": service.admission.abort(request.session_id)}
