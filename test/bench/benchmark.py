"""The order of work: prepare, check and warm up in parallel, time one by one, and report."""

import os
import time

import results
from arguments import parse_arguments
from checking import check, prepare_check
from machine import describe_machine
from peers import PEERS, warm_up_peer
from preparing import make_programs
from processes import Processes, Task
from running import measure_memopt
from table import describe_figures, format_table, name_column
from workloads import BUDGETS, USUAL, WORKLOADS

from measuring import MIB


def show_line(record):
    line = f"{record['workload']:19}{name_column(record) or 'check':25}"
    parts = [] if record["side"] == "check" else [describe_figures(record)]
    if planned := record.get("planned"):
        peak, running, host = (planned[f"{k}_bytes"] // MIB for k in ("peak", "running", "host"))
        step = f"{1000 * planned['step_seconds']:.1f} ms"
        parts.append(f"planned {step}, {peak} MiB, {running} running, {host} on the host")
    parts += [f"first loss {record['loss']:.3f}"] if record.get("loss") else []
    parts += [f"trains {record['trained']:,}"] if "trained" in record else []
    parts += [record[key] for key in ("remark", "error") if key in record]
    print(f"{line} {'; '.join(parts)} [{record.get('wall_seconds', 0):.0f} s]", flush=True)


class Benchmark:
    def __init__(self, arguments):
        self.arguments = arguments
        self.machine = describe_machine(arguments.device, arguments.target)
        self.processes = Processes(self.machine)
        self.earlier = results.keep_latest(results.read(arguments.results))
        chosen = [WORKLOADS[name] for name in dict.fromkeys(arguments.workloads or USUAL)]
        self.workloads = [each.make_small() if arguments.small else each for each in chosen]
        # By workload, and then by budget. A workload that is missing here is not timed.
        self.programs = {workload.name: {} for workload in self.workloads}
        self.has_failed = False

    def start_record(self, workload, side, variant=""):
        arguments, machine = self.arguments, self.machine
        versions, options = dict(machine.versions), []
        if side == "pytorch":
            del versions["memopt"]
            allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "")
            if machine.device == "cuda" and "expandable_segments:True" not in allocator:
                options.append("with the default allocator")
        elif machine.imitates:
            options.append(f"--target={machine.target}")
        if side == "memopt":
            options += [f"--host-budget={arguments.host_budget}"] if arguments.host_budget else []
            options += arguments.run_options
        identity = (machine.card, arguments.small, workload.name, side, variant, " ".join(options))
        return dict(zip(results.IDENTITY, identity, strict=True)) | {"versions": versions}

    def is_known(self, *what):
        """Whether the results have it, from this card and these versions."""
        record = self.start_record(*what)
        earlier = self.earlier.get(results.identify(record), {})
        return earlier.get("versions") == record["versions"] and "error" not in earlier

    def is_wanted(self, *what):
        return not (self.arguments.resume and self.is_known(*what))

    def list_plans(self, workload):
        """The compiler's options, by budget."""
        plans = {}
        for name in self.arguments.budgets:
            exists = name in workload.budgets or name not in BUDGETS
            if exists and self.is_wanted(workload, "memopt", name):
                size = workload.budgets.get(name, name)
                host = self.arguments.host_budget or workload.host_budget
                sizes = {"budget": size, "host-budget": "0" if name == "no-offload" else host}
                plans[name] = [f"--{flag}={value}" for flag, value in sizes.items() if value]
        return plans

    def list_peers(self, workload):
        return [
            name
            for name in workload.peers
            if name in self.arguments.peers and self.is_wanted(workload, "pytorch", name)
            if not PEERS[name].needs_gpu or self.machine.device == "cuda"
        ]

    def list_preparations(self):
        ours, checks, machine = [], [], self.machine
        for workload in self.workloads:
            name, gib = workload.name, workload.peer_gib
            if not (plans := self.list_plans(workload)):
                continue
            ours.append(Task(f"{name} programs", make_programs, (workload, machine, plans)))
            if self.arguments.prepare:
                checks.append(Task(f"{name} shallow program", prepare_check, (workload, machine)))
            elif not (self.arguments.no_check or self.is_known(workload, "check")):
                checks.append(Task(f"{name} check", check, (workload, machine), gib))
        return ours + checks

    def keep(self, record, result, task=None):
        record |= result | {"time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}
        results.append(self.arguments.results, record)
        show_line(record)
        if "error" in result:
            self.fail(task)

    def fail(self, task):
        self.has_failed = True
        if task and (lines := task.log.read_text(errors="replace").splitlines()):
            print(f"  {task.log} ends:", *(line[:200] for line in lines[-8:]), sep="\n    ")

    def list_peer_tasks(self):
        device = self.machine.device
        return [
            Task(f"{w.name} {peer}", warm_up_peer, (w, peer, device), PEERS[peer].estimate_gib(w))
            for w in self.workloads
            for peer in self.list_peers(w)
        ]

    def take_programs(self, task, result):
        workload = task.arguments[0]
        if task.function is check:
            self.keep(self.start_record(workload, "check"), result, task)
        else:
            outcome = result.get("error", "ready")
            print(f"{task.name}: {outcome} [{result['wall_seconds']:.0f} s]", flush=True)
            if "error" in result:
                self.fail(task)
        if "error" in result:
            self.programs.pop(workload.name, None)
        elif "programs" in result and workload.name in self.programs:
            self.programs[workload.name] = result["programs"]

    def prepare_and_time_peers(self):
        """Peers that compile, which takes minutes, start first."""
        peers = [] if self.arguments.prepare else self.list_peer_tasks()
        slow = [task for task in peers if PEERS[task.arguments[1]].compiles]
        tasks = slow + self.list_preparations() + [task for task in peers if task not in slow]
        for task, result in self.processes.run_together(tasks, self.arguments.jobs):
            if task.function is warm_up_peer:
                workload, peer, _ = task.arguments
                self.keep(self.start_record(workload, "pytorch", peer), result, task)
            else:
                self.take_programs(task, result)

    def time_memopt(self, workload):
        device, options = self.machine.device, self.arguments.run_options
        for budget, compiled in self.programs[workload.name].items():
            record = self.start_record(workload, "memopt", budget)
            if "error" in compiled:
                self.keep(record, compiled)
                continue
            name, program = f"{workload.name} {budget}", compiled["program"]
            task = Task(name, measure_memopt, (workload, program, device, options, name))
            self.keep(record, self.processes.run_alone(task), task)
            if options:
                print(task.log.read_text(errors="replace"), flush=True)

    def run(self):
        """Returns the status to exit with."""
        self.prepare_and_time_peers()
        for workload in self.workloads:
            if workload.name not in self.programs:
                print(f"{workload.name} is left out, for the error above", flush=True)
            elif not self.arguments.prepare:
                self.time_memopt(workload)
            else:
                for budget, compiled in self.programs[workload.name].items():
                    if "error" in compiled:
                        print(f"{workload.name} {budget}: {compiled['error']}")
                        self.has_failed = True
        return int(self.has_failed)


def main(words):
    arguments = parse_arguments(words)
    status = 0 if arguments.show else Benchmark(arguments).run()
    if arguments.prepare:
        return status
    records = results.read(arguments.results)
    named = [each for each in records if each["workload"] in (arguments.workloads or WORKLOADS)]
    print(f"\n{format_table(named)}")
    if arguments.plot:
        from plot import draw

        if not draw(named, arguments.plot):
            print("there is nothing to plot: that needs step times and the driver's figures")
    return status
