"""Whole jobs, from image files through the processor and the chat template to the answers."""

from dataclasses import replace

from accel.benchmarks.runner import BenchmarkPlan, Suite
from accel.benchmarks.runner.columns import ERROR, TIMES, metric, size, speed_up_over
from accel.benchmarks.runner.subject import Subject, import_offline
from accel.benchmarks.runner.suite import Case
from accel.benchmarks.suites.jobs.case import IMPLEMENTATIONS
from accel.benchmarks.suites.jobs.chats import QUESTIONS, AgentCase, QuestionsCase, UnrelatedCase
from accel.benchmarks.suites.jobs.grpo import GrpoCase
from accel.benchmarks.suites.jobs.inputs import MOST_IMAGE_TOKENS, Pictures, with_special_tokens
from accel.benchmarks.suites.jobs.processing import JpegCase, PhotoCase, VideoCase

_PHOTO, _SCREENSHOTS = Pictures(1, 1280, 960), Pictures(8, 1280, 720, "PNG")
_NO_IMAGE, _THUMBNAILS = Pictures(0, 0, 0), Pictures(UnrelatedCase.CALLS, 256, 192)
_WITHOUT_UINT8 = ("stock", "accel", "accel-reuse")


def _cases(plan: BenchmarkPlan) -> list[Case]:
    """`--tokens` limits an image's tokens. GRPO comes last, since a trainer leaves state in its process."""
    device, options = plan.device, plan.options
    subject = with_special_tokens(plan.subjects(usual="Qwen3-VL-2B", usual_lengths=[MOST_IMAGE_TOKENS])[0])
    new_tokens, rounds = options.new_tokens or 32, SUITE.rounds_in(plan)

    # On a CPU the agent takes minutes without `reuse`. So it and GRPO run once there, and other jobs are cut down.
    def shrunk(tokens: int) -> Subject:
        return replace(subject, tokens=tokens) if device.type == "cpu" and not options.tokens else subject

    few = options.rounds or plan.by_device(cpu=0, accelerator=3)
    sampled = options.new_tokens or plan.by_device(cpu=8, accelerator=32)
    agents = IMPLEMENTATIONS if few or options.baselines else (*_WITHOUT_UINT8, "accel-reuse-uint8")
    return [
        JpegCase("processor, JPEG", subject, _PHOTO),
        PhotoCase("processor, decoded photo", subject, _PHOTO),
        VideoCase("processor, decoded video", subject, Pictures(16, 1280, 720)),
        UnrelatedCase("nothing repeats, text", subject, device, _NO_IMAGE, new_tokens, rounds, _WITHOUT_UINT8),
        UnrelatedCase("nothing repeats, images", subject, device, _THUMBNAILS, new_tokens, rounds),
        QuestionsCase(f"{len(QUESTIONS)} questions", shrunk(300), device, _PHOTO, new_tokens, few or 1),
        AgentCase(f"agent, {_SCREENSHOTS.count} turns", subject, device, _SCREENSHOTS, new_tokens, few, agents),
        GrpoCase("GRPO step", shrunk(16), device, replace(_PHOTO, count=4), sampled, few),
    ]


SUITE = Suite(
    "jobs",
    "Time whole jobs that start from image files, such as a chat, also with reuse=True and uint8_pixels=True.",
    _cases,
    title="Whole jobs, with times measured and work counted",
    columns={
        **TIMES,
        **speed_up_over("accel"),
        "images processed": metric("images_processed", "{:.0f}".format),
        "images encoded": metric("images_encoded", "{:.0f}".format),
        "tokens prefilled": metric("tokens_prefilled", "{:,.0f}".format),
        "pixels sent": metric("pixel_bytes", size),
        "difference": ERROR,
    },
    legend={
        "images processed": "The number of images that the processor resized, counting repeats.",
        "images encoded": "The number of images that the vision encoder ran on, counting repeats.",
        "tokens prefilled": "The number of prompt tokens that the text model ran on, counting repeats.",
        "pixels sent": "The bytes of pixels that the processor returned, to be moved to the device.",
    },
    time_limit=1800,
    worker_key=lambda case: None,  # the cases have one model
    import_ahead=import_offline,
)
