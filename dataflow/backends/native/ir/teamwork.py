"""How threads share the parts of a loop, as LLVM source that each parallel function includes.

A *team* is a few words of memory. Its leader posts a task there, with a bit for each part. Any
thread claims a part by clearing its bit, so the leader never waits for a helper that is not there,
only for the parts that helpers have begun. Each thread starts at a place of its own, and so tends
to get the same rows as last time, which are in its cache.
"""

import enum
import platform

from dataflow.backends.native.compiler import HELPER_ENTRY, YIELD

MAX_PARTS = 32
TEAM_WORDS = 32


class TeamWord(enum.IntEnum):
    """The words of a team. Those that different threads write are a cache line apart."""

    UNCLAIMED = 0
    TASK = 1
    CONTEXT = 2
    PARTS = 3
    FINISHED = 8
    PHASE = 16


class TeamPhase(enum.IntEnum):
    """What a helper with nothing to do should do."""

    LINGER = 0
    """The leader is in Python. Wait a little, as it may be back at once."""
    STAY = 1
    LEAVE = 2


_SPINS_PER_YIELD = 128
_LINGERING_SPINS = 4096
_PAUSE = "call void @llvm.x86.sse2.pause()" if platform.machine() in ("x86_64", "AMD64") else ""


def _words(*words: TeamWord) -> str:
    return "\n  ".join(f"%{x.name} = getelementptr i64, ptr %team, i64 {x.value}" for x in words)


SOURCE = f"""
declare void @{YIELD}()

define internal void @relax(i64 %spins) {{
  {_PAUSE}
  %phase = urem i64 %spins, {_SPINS_PER_YIELD}
  %is_due = icmp eq i64 %phase, 0
  br i1 %is_due, label %yield, label %end
yield:
  call void @{YIELD}()
  br label %end
end:
  ret void
}}

define internal i1 @take_part(ptr %team, i64 %first) noinline {{
  {_words(TeamWord.TASK, TeamWord.CONTEXT, TeamWord.FINISHED)}
  %free = load atomic i64, ptr %team monotonic, align 8
  %is_any = icmp ne i64 %free, 0
  br i1 %is_any, label %claim, label %end
claim:
  %turned = call i64 @llvm.fshr.i64(i64 %free, i64 %free, i64 %first)
  %ahead = call i64 @llvm.cttz.i64(i64 %turned, i1 false)
  %sum = add i64 %first, %ahead
  %part = and i64 %sum, 63
  %bit = shl i64 1, %part
  %others = xor i64 %bit, -1
  %before = atomicrmw and ptr %team, i64 %others acq_rel
  %won = and i64 %before, %bit
  %has_won = icmp ne i64 %won, 0
  br i1 %has_won, label %work, label %end
work:
  %task = load ptr, ptr %TASK
  %context = load ptr, ptr %CONTEXT
  call void %task(ptr %context, i64 %part)
  atomicrmw add ptr %FINISHED, i64 1 release
  br label %end
end:
  ret i1 %is_any
}}

define internal void @spread(ptr %team, ptr %task, ptr %context, i64 %parts) noinline {{
  {_words(TeamWord.TASK, TeamWord.CONTEXT, TeamWord.PARTS, TeamWord.FINISHED)}
  %is_small = icmp eq i64 %parts, 1
  br i1 %is_small, label %alone, label %post
alone:
  call void %task(ptr %context, i64 0)
  ret void
post:
  store ptr %task, ptr %TASK
  store ptr %context, ptr %CONTEXT
  store atomic i64 %parts, ptr %PARTS monotonic, align 8
  store atomic i64 0, ptr %FINISHED monotonic, align 8
  %beyond = shl i64 1, %parts
  %all = sub i64 %beyond, 1
  store atomic i64 %all, ptr %team release, align 8
  br label %work
work:
  %was_any = call i1 @take_part(ptr %team, i64 0)
  br i1 %was_any, label %work, label %wait
wait:
  %spins = phi i64 [1, %work], [%more, %idle]
  %finished = load atomic i64, ptr %FINISHED acquire, align 8
  %is_done = icmp eq i64 %finished, %parts
  br i1 %is_done, label %end, label %idle
idle:
  call void @relax(i64 %spins)
  %more = add i64 %spins, 1
  br label %wait
end:
  ret void
}}

define void @{HELPER_ENTRY}(ptr %team, i64 %rank, i64 %size) {{
start:
  {_words(TeamWord.PARTS, TeamWord.PHASE)}
  br label %look
look:
  %spins = phi i64 [1, %start], [1, %work], [%more, %rest]
  %free = load atomic i64, ptr %team acquire, align 8
  %is_any = icmp ne i64 %free, 0
  br i1 %is_any, label %work, label %idle
work:
  %parts = load atomic i64, ptr %PARTS monotonic, align 8
  %scaled = mul i64 %parts, %rank
  %first = udiv i64 %scaled, %size
  call i1 @take_part(ptr %team, i64 %first)
  br label %look
idle:
  %phase = load atomic i64, ptr %PHASE monotonic, align 8
  %is_lingering = icmp eq i64 %phase, {TeamPhase.LINGER.value}
  %is_bored = icmp ugt i64 %spins, {_LINGERING_SPINS}
  %gives_up = and i1 %is_lingering, %is_bored
  %is_dismissed = icmp eq i64 %phase, {TeamPhase.LEAVE.value}
  %leaves = or i1 %gives_up, %is_dismissed
  br i1 %leaves, label %end, label %rest
rest:
  call void @relax(i64 %spins)
  %more = add i64 %spins, 1
  br label %look
end:
  ret void
}}
"""
