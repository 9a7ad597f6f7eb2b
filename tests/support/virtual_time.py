"""A clock for the mesh under which threads take turns, and time passes only when all of them wait.

So a timeout costs no real time, and no load on the machine changes what happens.
"""

import math
import threading

LIMIT = 300  # virtual seconds, after which the test is taken to hang


class Ended(BaseException):
    """Unwinds a thread that still waits when its test is over."""


class Scheduler:
    """Runs one thread at a time, from the test's own thread."""

    def __init__(self):
        self.now, self.current, self.threads, self.ended = 0.0, None, [], False
        self.turn_over = threading.Semaphore(0)

    def wait(self, condition, seconds=math.inf):
        """In one of our threads: lets the others run. Returns whether the condition came true."""
        thread = self.current
        thread.condition, thread.deadline = condition, self.now + seconds
        if not (self.ended or condition()):
            self.turn_over.release()
            thread.turn.acquire()
        if self.ended:
            raise Ended
        return condition()

    def sleep(self, seconds):
        self.wait(lambda: False, seconds)

    def run_until(self, condition):
        """Looks at the condition whenever all threads wait."""
        while True:
            while thread := next(filter(self._is_ready, self.threads), None):
                self._run(thread)
            if condition():
                return
            deadlines = (each.deadline for each in self.threads if not each.clock.halted)
            self.now = min(deadlines, default=math.inf)
            assert self.now < LIMIT, "waited in vain"

    def end(self):
        self.ended = True
        while self.threads:
            self._run(self.threads[0])

    def _is_ready(self, thread):
        return not thread.clock.halted and (thread.deadline <= self.now or thread.condition())

    def _run(self, thread):
        self.current = thread
        thread.turn.release()
        self.turn_over.acquire()
        if thread.error:
            raise thread.error


class VirtualClock:
    """One process's clock. While it is `halted`, none of its threads runs."""

    def __init__(self, scheduler):
        self.scheduler, self.halted = scheduler, False

    def now(self):
        return self.scheduler.now

    def Condition(self):
        return Condition(self.scheduler)

    def Event(self):
        return Event(self.scheduler)

    def Thread(self, target, args=(), daemon=True):
        return Thread(self, target, args)


class Thread:
    def __init__(self, clock, target, args):
        self.clock, self.scheduler, self.turn = clock, clock.scheduler, threading.Semaphore(0)
        self.condition, self.deadline, self.error = lambda: True, math.inf, None
        self._real = threading.Thread(target=self._run, args=(target, args), daemon=True)

    def start(self):
        self.scheduler.threads.append(self)
        self._real.start()

    def is_alive(self):
        return self in self.scheduler.threads

    def join(self):
        self.scheduler.wait(lambda: not self.is_alive())

    def _run(self, target, args):
        self.turn.acquire()
        try:
            target(*args)
        except Ended:
            pass
        except BaseException as error:
            self.error = error
        self.scheduler.threads.remove(self)
        self.scheduler.turn_over.release()


class Event:
    def __init__(self, scheduler):
        self._scheduler, self._is_set = scheduler, False

    def set(self):
        self._is_set = True

    def is_set(self):
        return self._is_set

    def wait(self, seconds=math.inf):
        return self._scheduler.wait(self.is_set, seconds)


class Condition:
    """Needs no lock, since a thread loses its turn only by waiting."""

    def __init__(self, scheduler):
        self._scheduler, self._notices = scheduler, 0

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def notify(self):
        self._notices += 1

    def wait(self):
        before = self._notices
        self._scheduler.wait(lambda: self._notices > before)
