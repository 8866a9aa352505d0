from fastapi import APIRouter, Request

from headrace_gateway.schema.replies import Model, ModelList
from headrace_gateway.state import Gateway, caller_of
from headrace_queue.pool import ServedModel

router = APIRouter()


@router.get("/models")
async def list_models(request: Request) -> ModelList:
    found = Gateway.of(request).models_for(caller_of(request))
    listed = [_described(name, model) for name, model in found.items()]
    return ModelList(object="list", data=listed)


@router.get("/models/{model:path}")
async def retrieve_model(model: str, request: Request) -> Model:
    return _described(model, await Gateway.of(request).find_model(model, caller_of(request)))


def _described(name: str, model: ServedModel) -> Model:
    return Model(
        id=name,
        object="model",
        created=int(model.first_seen_s),
        owned_by="headrace",
        max_model_len=min((card.max_total_tokens for card in model.ready), default=None),
        parent=model.base,
    )
