//! Whether a far side is given another request: not while it has too many, nor for a while after it has failed.

use std::time::{Duration, Instant};

use super::{Fate, Fault};

/// Fewer may be the doing of one odd request.
const FAILURES_IN_A_ROW: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

pub struct Circuit {
    /// How many more requests may be in flight.
    room: usize,
    timeout: Duration,
    failures: u32,
    pause: Option<Pause>,
    /// When a request was first given up on, if nothing has been heard since.
    silent_since: Option<Instant>,
}

struct Pause {
    began: Instant,
    length: Duration,
    has_trial: bool,
}

/// A place among the requests in flight, to be given back to [`Circuit::leave`].
pub struct Pass {
    /// It is the one request that finds out whether a pause can end.
    is_trial: bool,
}

impl Circuit {
    pub fn new(room: usize, timeout: Duration) -> Self {
        Self { room, timeout, failures: 0, pause: None, silent_since: None }
    }

    pub fn enter(&mut self, now: Instant) -> Result<Pass, Fate> {
        if self.pause.as_ref().is_some_and(|pause| pause.has_trial || now < pause.began + pause.length) {
            return Err(Fate::Paused);
        }
        self.room = self.room.checked_sub(1).ok_or(Fate::Full)?;
        self.pause.iter_mut().for_each(|pause| pause.has_trial = true);
        Ok(Pass { is_trial: self.pause.is_some() })
    }

    pub fn leave(&mut self, pass: &Pass) {
        self.room += 1;
        self.pause.iter_mut().for_each(|pause| pause.has_trial &= !pass.is_trial);
    }

    pub fn note_ending(&mut self, pass: &Pass, fault: Option<&Fault>, now: Instant) {
        match fault {
            None | Some(Fault::Refusal(_) | Fault::NoRoom) => {
                (self.failures, self.pause, self.silent_since) = (0, None, None)
            }
            Some(Fault::Failure(_)) if self.failures + 1 < FAILURES_IN_A_ROW => self.failures += 1,
            Some(Fault::Failure(_) | Fault::Silence) => self.begin_pause(pass, now),
        }
    }

    /// Callers whose deadlines are shorter than the timeout would otherwise never show that the far side hangs.
    pub fn note_abandonment(&mut self, pass: &Pass, now: Instant) {
        if now - *self.silent_since.get_or_insert(now) >= self.timeout {
            self.begin_pause(pass, now);
        }
    }

    fn begin_pause(&mut self, pass: &Pass, now: Instant) {
        let length = match &self.pause {
            None => FIRST_PAUSE,
            Some(pause) if pass.is_trial => LONGEST_PAUSE.min(2 * pause.length),
            Some(_) => return,
        };
        (self.failures, self.pause) = (FAILURES_IN_A_ROW, Some(Pause { began: now, length, has_trial: pass.is_trial }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn call(circuit: &mut Circuit, fault: Option<Fault>, now: Instant) -> Result<(), Fate> {
        let pass = circuit.enter(now)?;
        circuit.note_ending(&pass, fault.as_ref(), now);
        circuit.leave(&pass);
        Ok(())
    }

    #[test]
    fn pauses_double_while_single_trials_fail_and_end_with_an_answer() {
        let (circuit, mut now) = (&mut Circuit::new(9, SECOND), Instant::now());
        let failure = || Some(Fault::bad_answer("is bad"));
        for fault in [failure(), failure(), None, failure(), failure(), failure()] {
            call(circuit, fault, now).unwrap();
        }
        for seconds in [1, 2, 4, 8, 16, 30, 30] {
            now += seconds * SECOND;
            assert_eq!(call(circuit, None, now - SECOND / 10), Err(Fate::Paused));
            call(circuit, failure(), now).unwrap();
        }
        now += LONGEST_PAUSE;
        let trial = circuit.enter(now).unwrap();
        assert_eq!(call(circuit, None, now), Err(Fate::Paused));
        circuit.leave(&trial);
        call(circuit, None, now).unwrap();
        assert!([(); 2].iter().all(|()| circuit.enter(now).is_ok()));
    }

    #[test]
    fn one_timeout_begins_a_pause_and_so_do_callers_who_give_up_for_as_long() {
        let (circuit, now) = (&mut Circuit::new(9, 2 * SECOND), Instant::now());
        for seconds in 0..=2 {
            let pass = circuit.enter(now + seconds * SECOND).unwrap();
            circuit.note_abandonment(&pass, now + seconds * SECOND);
        }
        assert_eq!(call(circuit, None, now + 2 * SECOND), Err(Fate::Paused));

        let circuit = &mut Circuit::new(9, SECOND);
        call(circuit, Some(Fault::Silence), now).unwrap();
        assert_eq!(call(circuit, None, now), Err(Fate::Paused));
    }
}
