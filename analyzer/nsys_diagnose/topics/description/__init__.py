"""One description of the program, which the rules read and the report shows in a line."""

from functools import partial

from nsys_diagnose.catalogue.engines import LANGUAGE_ENGINES
from nsys_diagnose.findings.rule import Section, TraceNeeds
from nsys_diagnose.model.program import ProgramDescription
from nsys_diagnose.model.result import DiagnosisFields
from nsys_diagnose.program.description import Program


def _summary(program: Program, has_other_loops: bool) -> str:
    framework, engine = program.framework.name, program.framework.engine
    kind = framework + (f" {program.mode.value}" if program.mode else "") + (f" in {engine}" if engine else "")
    where = " in decode" if engine in LANGUAGE_ENGINES else " in the main loop"
    known = [
        program.precision.value.upper() if program.precision else "",
        f"optimizer {program.optimizer.value}" if program.optimizer else "",
        f"batch {program.batch.value}{where * has_other_loops}" if program.batch else "",
        f"on {program.platform.value}" if program.platform.value != "Linux" else "",
    ]
    return ", ".join([kind, *filter(None, known)])


def section(run: TraceNeeds) -> Section:
    program = run.program
    description = ProgramDescription(
        summary=_summary(program, len({own.segment.number for own in run.window.stretches} - {None}) > 1),
        framework=program.framework.trait,
        engine=program.framework.engine_trait,
        mode=program.mode,
        precision=program.precision,
        passes=program.passes,
        optimizer=program.optimizer,
        batch=program.batch,
        platform=program.platform,
    )
    return partial(DiagnosisFields, framework=program.framework.name, program=description)
