"""From a name, a folder or a .fuse file to the service of its kind."""

from fuseline import llm
from fuseline.llm.saved import load_with_tokenizer
from fuseline.native.device import resolve_device
from fuseline.runtime.language_model import DEFAULT_LENGTH
from fuseline.serve.generation import GenerationService
from fuseline.serve.options import Options
from fuseline.serve.service import Service

_SLOTS = 8


def open_service(options: Options) -> Service:
    name, waiting = options.served_name, options.max_waiting
    if options.is_saved:
        lm = load_with_tokenizer(options.model, options.device, options.tokenizer)
        if "languages" not in lm._generation.get("source", ()):
            return GenerationService(name, lm, waiting)
        from fuseline.serve.transcription import SavedRecognizer, TranscriptionService

        return TranscriptionService(name, SavedRecognizer(lm), 1, waiting)
    resolve_device(options.device)
    kind = _kind_of(options.model)
    if kind == "embeddings":
        from fuseline.serve.embeddings import EmbeddingService

        options.refuse("a model of embeddings", "draft", "tokenizer")
        return EmbeddingService(options)
    if kind == "speech":
        from fuseline.serve.transcription import TranscriptionService
        from fuseline.speech.recognizer import Recognizer

        options.refuse("a speech model", "draft", "tokenizer", "max_length", "max_batch")
        model = Recognizer(options.model, options.device, options.dtype, options.quantize)
        return TranscriptionService(name, model, 1 if model.generates else None, waiting)
    lm = llm.compile(
        options.model,
        options.max_length or DEFAULT_LENGTH,
        options.max_batch or _SLOTS,
        draft=options.draft,
        max_beams=1,
        calibrate=options.calibrate,
        tokenizer=options.tokenizer,
        **options.for_compile(),
    )
    return GenerationService(name, lm, waiting)


def _kind_of(name: str) -> str:
    """What cannot be read counts as text, and `llm.compile` then says why."""
    import transformers
    from transformers.utils.hub import cached_file

    from fuseline.speech.recognizer import recognises_speech

    if name.endswith(".gguf"):
        return "text"
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if recognises_speech(config):
            return "speech"
        cached_file(name, "modules.json")  # which makes it a model of sentence-transformers
    except (OSError, ValueError):
        return "text"
    return "embeddings"
