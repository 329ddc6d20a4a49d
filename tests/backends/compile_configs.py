"""Compiles configs for a card that is not there. A script, since it needs Triton without the interpreter."""

import json
import sys
from dataclasses import asdict

from tuner.bench.cards import Card
from tuner.bench.workers.compiler import Compiler
from tuner.core.gpu import Gpu
from tuner.core.task import Task

gpu = Gpu("absent", int(sys.argv[1]), 132, 232448)
compiler = Compiler(Card(gpu, 2**36), 0)
report = []
for target, dtype, shape, config, build in json.loads(sys.argv[2]):
    task = Task("any", gpu.name, dtype, shape)
    names = compiler.plan(target, task, config)
    built = compiler.build(target, task, config, names) if build else {}
    report.append({"names": names, "built": [asdict(binary) for binary in built.values()]})
print(json.dumps(report))
