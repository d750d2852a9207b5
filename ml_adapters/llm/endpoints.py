"""From an endpoint or a saved transcript to a finding, and from its evidence to a judgement."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import tracing
from ml_adapters.llm import folders, transcripts
from ml_adapters.llm.asking import Asker
from ml_adapters.llm.client import ApiClient, clean_url
from ml_adapters.llm.discovery import Wishes
from ml_adapters.llm.inquiry import Inquiry
from ml_adapters.llm.reading import TranscriptReader, kind_of, read_stored, stored_files
from ml_adapters.llm.transcripts import Api, Exchange, TranscriptFile, TranscriptHeader
from ml_adapters.pytorch.outputs.network import spread_carrier
from ml_adapters.pytorch.training import Device
from tracing.budget import BudgetLike
from tracing.codes import MAX_COLLUDERS, require_count
from tracing.decoders.sufficiency import enough
from tracing.formats import DEFAULT_LIMITS, Limits
from tracing.judgement.case import JudgedCase
from tracing.judgement.replay import open_case, replay
from tracing.records.suspects import Transcript
from zkcred.errors import InvalidEvidence, MalformedInput
from zkcred.outputs import PathLike, require_free

_OTHER_PROMPTS = (
    "the server counts other tokens in the prompts than the release's tokenizer does, so it adds a "
    "system prompt or a prefix, or has another chat template or tokenizer; try --api completions, "
    "or give its system prompt as --system"
)
_OTHER_MODEL = (
    "it may be another model, or one that was fine-tuned or quantised too far, or the server may "
    "change the prompts; check --release and --served-model"
)


class _TextRelease:
    """A release of a Hugging Face folder, with its configuration and its tokenizer."""

    def __init__(self, registry: tracing.Registry, name: str) -> None:
        self.registry, self.release = registry, registry.get_release(name)
        self.carrier = spread_carrier(self.release.carrier("spread"))
        self.files = folders.TextFiles(self.release.layout, self.release.name)

    @contextmanager
    def reader(self, first: Exchange, device: Device) -> Iterator[TranscriptReader]:
        with folders.open_network(self.files.config, self.carrier, first.api, device) as network:
            yield TranscriptReader(network, self.files.vocabulary, kind_of(first), None)

    def trace(
        self, reader: TranscriptReader, content: bytes, path: Path, budget: BudgetLike | None
    ) -> tracing.Finding:
        """`reader` has read the transcript whose bytes are `content`."""
        stored = stored_files(content, self.files.config_json, self.files.tokenizer_json)
        cause = _OTHER_PROMPTS if reader.prompts_differ else _OTHER_MODEL
        transcript = Transcript(self.release.name, stored, lambda *_: reader.readout(), cause, path)
        return self.registry.trace(answers=transcript, budget=budget)


def trace_endpoint(
    registry: tracing.Registry,
    url: str,
    *,
    release: str,
    transcript: PathLike,
    served_model: str | None = None,
    api: Api | None = None,
    answers: str | None = None,
    top: int | None = None,
    system: str | None = None,
    prompts: Sequence[str] = (),
    max_tokens: int = Wishes.max_tokens,
    colluders: int | None = None,
    parallel: int = Wishes.parallel,
    budget: BudgetLike | None = None,
    device: Device = None,
) -> tracing.Finding:
    """Ask the API whose root is `url`, keep its answers in the file `transcript`, and trace them.

    If that file exists, it is carried on. Asking stops at `max_tokens`, or once there is enough to
    name each of `colluders`: by default, as many as the release was planned for. `answers` is
    "logprobs", "greedy" or "sampled". The API's key comes from ZKCRED_API_KEY.
    """
    wishes = Wishes(served_model, api, answers, top, system, prompts, max_tokens, parallel)
    wishes.check()
    url, path = clean_url(url), Path(transcript)
    level = registry.affordable(budget)  # before anything is paid for
    registry.require_outside(path)
    if not path.exists():
        require_free(path)
    model = _TextRelease(registry, release)
    code = model.release.code("spread")
    colluders = code.scheme.colluders if colluders is None else colluders
    require_count("colluders", colluders, MAX_COLLUDERS)
    header = TranscriptHeader(1, model.release.name, url)
    with closing(ApiClient(url)) as client, closing(TranscriptFile(path, header)) as file:
        inquiry = Inquiry(
            Asker(client, model.files.tokenizer), file, model.files.vocabulary, wishes
        )
        first = inquiry.begin(folders.writes_text(model.files.config))
        with model.reader(first, device) as reader:
            inquiry.pursue(reader, code, colluders, enough(level, model.release.capacity))
            return model.trace(reader, transcripts.encode(header, file.exchanges), path, budget)


def trace_transcript(
    registry: tracing.Registry,
    transcript: PathLike,
    *,
    release: str | None = None,
    budget: BudgetLike | None = None,
    device: Device = None,
) -> tracing.Finding:
    """Trace a saved transcript offline, by default for the release that it names."""
    header, exchanges = transcripts.load(Path(transcript))
    if not exchanges:
        raise MalformedInput(f"{transcript} holds no answer")
    model = _TextRelease(registry, release or header.release)
    with model.reader(exchanges[0], device) as reader:
        reader.extend(exchanges)
        return model.trace(reader, transcripts.encode(header, exchanges), Path(transcript), budget)


def judge(
    path: PathLike,
    *,
    head: str,
    transcript: PathLike | None = None,
    device: Device = None,
    limits: Limits = DEFAULT_LIMITS,
) -> tracing.Judgement:
    """`tracing.judge` for a case on a transcript, which is compared with any `transcript` file."""
    with open_case(path, head, limits) as case:
        return replay_transcript(case, transcript, device)


def replay_transcript(
    case: JudgedCase, transcript: PathLike | None, device: Device = None
) -> tracing.Judgement:
    """`judge`, for a case that is open."""
    if transcript is not None:
        given = transcripts.encode(*transcripts.load(Path(transcript)))
        if given != case.transcript():
            raise InvalidEvidence("this transcript is not the one that the case investigated")
    return replay(case, rerun=partial(read_stored, device=device))
