"""Make all the edits of a model that a what-if asks for, in an order in which they combine."""

from __future__ import annotations

from collections.abc import Iterator

from chakra_tools.errors import ChakraError
from chakra_tools.hardware.gpu import Gpu
from chakra_tools.hardware.retiming import KernelModel
from chakra_tools.job.info import FEWER_MICROBATCHES, OTHER_DTYPE, OTHER_LAYERS
from chakra_tools.job.job import Job
from chakra_tools.job.kinds import ANNOTATION, GAP, STEP_PREFIX, WAIT
from chakra_tools.job.replay.run import Run
from chakra_tools.notes import Notes
from chakra_tools.predict.model.batch import change_batch, require_shapes
from chakra_tools.predict.model.buckets import Buckets, Limits, OtherReductions
from chakra_tools.predict.model.layer_finder import LayerFinder, find_block
from chakra_tools.predict.model.layers import change_layers, layers_of_chunks
from chakra_tools.predict.model.like_ranks import comm_rows_of, first_of_like_ranks
from chakra_tools.predict.model.microbatches import change_microbatches, runs_all_forward_first
from chakra_tools.predict.model.passes import Stages
from chakra_tools.predict.model.peak_memory import count_allocations, memory_after, peak_of
from chakra_tools.predict.model.precision import arithmetic_dtypes, float8_share, to_bfloat16, to_float8
from chakra_tools.predict.model.reading import read_programs
from chakra_tools.predict.model.retiming import CommModel, Retimer
from chakra_tools.predict.program.building import BuiltJob, TracedStep, build_job
from chakra_tools.predict.program.float8 import recipe_for
from chakra_tools.predict.program.program import Op, Program, ops_of
from chakra_tools.predict.what_if import ModelEdits
from chakra_tools.records import as_upper_bound
from chakra_tools.text import ms

MOST_NODES = 5_000_000  # of the edited step, on all ranks together
_MOSTLY_FLOAT8 = 1 / 3  # of the matmuls' time; a large head in 16 bits can take half


def edit_model(
    run: Run, step_index: int, edits: ModelEdits, gpus: list[Gpu], comm_model: CommModel, notes: Notes
) -> BuiltJob | None:
    """Return None if the model already is as asked. `gpus` has the GPU whose model retimes each rank's kernels."""
    require_few_nodes(int((run.job.steps.of_node == step_index).sum()))
    editor = _Editor(run, step_index, gpus, comm_model, notes)
    programs = editor.programs
    older_bytes = [count_allocations(program) for program in programs]
    traced_peaks = [peak_of(program) for program in programs]

    # Tensors are followed through the step as it was traced, so those edits come before any copies are made.
    is_changed = False
    if edits.batch and editor.change_batch(*edits.batch):
        is_changed = True
        for program, traced_bytes in zip(programs, older_bytes, strict=True):
            program.buffer_growth = count_allocations(program) - traced_bytes
    if edits.dtype and editor.change_dtype(edits.dtype):
        is_changed = True
        for program in programs:
            count_allocations(program)
    if edits.layers or edits.bucket_bytes:
        is_changed |= editor.change_layers_and_buckets(edits.layers, edits.bucket_bytes)
    if edits.microbatches:
        is_changed |= editor.change_microbatches(edits.microbatches)
    if not is_changed:
        return None

    for program, peak in zip(programs, traced_peaks, strict=True):
        program.memory = memory_after(program, peak)
    if not all(program.memory for program in programs):
        text = "the new peak of memory, which needs the lifetimes of tensors from an execution trace"
        notes.say("left out", "memory_unknown", text)
    _note_lasting_stalls(programs, notes)
    return built_step(programs, run.job, step_index, notes)


def built_step(programs: list[Program], traced: Job, step_index: int, notes: Notes) -> BuiltJob:
    """Return the job of programs that were read from that step."""
    number = traced.steps.numbers[step_index]
    if traced.steps.marked_by != "profiler":
        for program in programs:
            _mark_as_one_step(program, number)
    return build_job(programs, notes, TracedStep(traced, number))


def _mark_as_one_step(program: Program, number: int) -> None:
    """Put a ProfilerStep record around the step.

    Without a record around it, a reader of the written graphs would take its microbatches for steps.
    """
    record = Op(f"{STEP_PREFIX}{number}", ANNOTATION, on_host=True, lane=program.main_lane)
    for op in ops_of(program.calls):
        if op.on_host and op.lane == program.main_lane:
            op.owners = tuple(owner or record for owner in op.owners)
            if op.parent is None and op.role not in (GAP, WAIT):
                op.parent = record
    program.calls[0].ops.insert(0, record)


def _note_lasting_stalls(programs: list[Program], notes: Notes) -> None:
    stalls = [op.work for program in programs for op in ops_of(program.calls) if op.happens_once]
    if stalls:
        text = (
            f"a stream stalls for {ms(max(stalls))} before its first kernel, which the step before does not explain; "
            "that stays once, and the low end of the range is without it"
        )
        notes.say("guessed", "stall_stays_once", text)


def require_few_nodes(count: float) -> None:
    if count > MOST_NODES:
        raise ChakraError(
            f"The edited step would have about {count:,.0f} nodes, and the limit is {MOST_NODES:,}.",
            "Edit a job of fewer ranks, and widen it with `chakra scale`.",
        )


class _Editor:
    """Each method returns whether it changed anything."""

    def __init__(self, run: Run, step_index: int, gpus: list[Gpu], comm_model: CommModel, notes: Notes) -> None:
        job = run.job
        first_like = first_of_like_ranks(
            run, lambda index: (gpus.index(gpus[index]), comm_model.traits_of(comm_rows_of(job, index)))
        )
        self.programs = read_programs(run, step_index, first_like)
        retimers = [Retimer(KernelModel(gpu), comm_model) for gpu in gpus]
        self._retimers = [retimers[gpus.index(gpus[index])] for index in dict.fromkeys(first_like)]
        self._job = job
        self._notes = notes

    def _ranks(self) -> Iterator[tuple[Program, Retimer, Notes]]:
        """Yield what the edit of each step needs. What it then notes is counted for each of its like ranks."""
        for program, retimer in zip(self.programs, self._retimers, strict=True):
            notes = Notes(note for note in self._notes if note.count is None)
            yield program, retimer, notes
            self._notes.add(list(notes) * len(program.like_ranks))

    def _already(self, text: str) -> bool:
        self._notes.say("warning", "no_effect", f"{text}, so that edit changes nothing")
        return False

    def _record(self, change_kind: str) -> None:
        for program in self.programs:
            program.info.account.change_kinds += (change_kind,)

    def _require_room(self, growth: float) -> None:
        require_few_nodes(
            growth * sum(len(call.ops) * len(program.like_ranks) for program in self.programs for call in program.calls)
        )

    def change_batch(self, traced: int, wanted: int) -> bool:
        if traced == wanted:
            return self._already(f"the batch is {traced} already")
        for program, retimer, notes in self._ranks():
            change_batch(program, traced, wanted, retimer, notes)
        return True

    def change_dtype(self, dtype: str) -> bool:
        times = arithmetic_dtypes(self.programs)
        if not times:
            raise ChakraError(
                "--dtype needs matmuls, convolutions or attention on a GPU, and the step has none.",
                "There is no model of a CPU's rates. For a GPU, use `chakra dry-run` on the changed script.",
            )
        if dtype == "float8" and times["float8"]:
            share = float8_share(self.programs)
            if share >= _MOSTLY_FLOAT8 or len(times) == 1:
                return self._already(f"the job multiplies in float8 already, for {share:.0%} of its matmuls' time")
            del times["float8"]  # as where only the head is in float8
        traced = "float8" if times["float8"] else times.most_common(1)[0][0]
        if traced == dtype or (traced, dtype) == ("float16", "bfloat16"):
            return self._already(f"the job multiplies in {traced} already")
        if traced not in ("float32", "float16", "bfloat16"):
            raise ChakraError(
                f"The job multiplies in {traced}, and only float32 and 16-bit jobs can be made narrower.",
                "Use `chakra dry-run` on the changed script.",
            )
        self._record(OTHER_DTYPE)
        infers_in_16_bits = traced != "float32" and not any(program.is_training for program in self.programs)
        recipe = recipe_for(self._job.nodes.names, infers_in_16_bits)
        for program, retimer, notes in self._ranks():
            require_shapes(program.calls, "--dtype")
            if traced == "float32":
                to_bfloat16(program, retimer, notes)
            if dtype == "float8":
                to_float8(program, recipe, retimer, notes)
            if program.has_opaque_kernels() and program.info.memory:
                text = "the tensors of compiled kernels are not recorded, so the new peak of memory is an upper bound"
                program.info.memory = as_upper_bound(program.info.memory)
                notes.say("warning", "memory_of_compiled", text)
        return True

    def change_layers_and_buckets(self, layers: int | None, bucket_bytes: int | None) -> bool:
        all_buckets = [Buckets(program) for program in self.programs]
        with_buckets = [buckets for buckets in all_buckets if buckets.exist]
        if bucket_bytes and not with_buckets:
            raise ChakraError(
                "--bucket-size needs DDP's all-reduces, and the step has none that add up to its gradients.",
                "FSDP and pipelines have no buckets. Trace a step in which DDP reduces.",
            )
        if bucket_bytes and all(buckets.has_limit(bucket_bytes) for buckets in with_buckets):
            self._already("the traced buckets are those of that size")
            if not layers:
                return False
            bucket_bytes = None

        if bucket_bytes:
            for buckets in with_buckets:
                buckets.require_gradient_sizes()
        finders = self._layer_finders() if layers else []
        wanted = self._wanted_layers(layers, finders) if layers else None
        if wanted is None and not bucket_bytes:
            return False
        for buckets in with_buckets:
            buckets.take_out()
        if wanted:
            if with_buckets:  # their calls have moved
                finders = self._layer_finders()
            for finder, (program, retimer, notes) in zip(finders, self._ranks(), strict=True):
                other_reductions = OtherReductions(program)
                change_layers(finder, wanted, retimer, notes)
                other_reductions.follow_the_parameters(retimer, notes)
        for buckets, (_, retimer, notes) in zip(all_buckets, self._ranks(), strict=True):
            if buckets.exist:
                limits = Limits(bucket_bytes, bucket_bytes) if bucket_bytes else buckets.traced_limits()
                buckets.put_in(limits, retimer, notes)
        return True

    def _layer_finders(self) -> list[LayerFinder]:
        stages = Stages(self._job, self.programs)
        schedule = stages.schedule_of(self.programs)
        return [LayerFinder(program, stages, schedule) for program in self.programs]

    def _wanted_layers(self, layers: int, finders: list[LayerFinder]) -> list[int] | None:
        """Return the number for each chunk of the pipeline, or None if the job has that many."""
        block = find_block(finders)
        traced = block.total
        of_stages = [str(like + unlike) for like, unlike in zip(block.counts, block.unlike, strict=True)]
        on_stages = f" ({' + '.join(of_stages)} on its stages)" if len(of_stages) > 1 else ""
        self._notes.say("inferred", "layers_found", f"the trace has {traced} layers{on_stages}{block.description}")
        text = "of those layers that are unlike the rest, which stay as they are and get no copies"
        self._notes.count("inferred", "layers_kept", text, sum(block.unlike))
        if layers == traced:
            self._already(f"the model has {layers} layers already")
            return None
        if min(block.counts) == 2:
            text = "no traced layer lies between two others, so prefetches may be missed; three or more are safer"
            self._notes.say("warning", "layers_few", text)
        self._require_room(layers / traced)
        self._record(OTHER_LAYERS)
        return layers_of_chunks(block, layers)

    def change_microbatches(self, wanted: int) -> bool:
        if self._job.steps.batches:
            raise ChakraError("A serving step has no microbatches.", "For more requests in a step, use --batch.")
        if self._job.steps.marked_by == "window" and not any(program.is_training for program in self.programs):
            raise ChakraError(
                "The trace has no backward pass and nothing that marks a step, so it has no microbatches.",
                "For more samples in a step, use --batch.",
            )
        stages = Stages(self._job, self.programs)
        schedule = stages.schedule_of(self.programs)
        is_gpipe = runs_all_forward_first(self.programs, stages, schedule)
        traced = schedule.microbatches
        text = f"the trace has {traced} microbatch{'es' if traced > 1 else ''} in a step"
        if stages.count > 1:
            order = "GPipe" if is_gpipe else "interleaved 1F1B" if schedule.virtual_stages > 1 else "1F1B"
            text += f", in {order}'s order on {stages.count} stages"
        self._notes.say("inferred", "microbatches_found", text)
        if wanted == traced:
            return self._already("the step has that many microbatches already")
        self._require_room(wanted / traced)
        if wanted < traced:
            self._record(FEWER_MICROBATCHES)
        for program, retimer, notes in self._ranks():
            change_microbatches(
                program, stages, schedule, wanted, all_forward_first=is_gpipe, retimer=retimer, notes=notes
            )
        return True
