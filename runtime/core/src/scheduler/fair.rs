//! Rule 5: start-time fair queueing among a few numbered flows.
//!
//! A flow that was idle goes next, and flows that stay busy get equal service. Idling earns no credit.

pub struct FairShares {
    served: Vec<f64>,
    clock: f64,
}

impl FairShares {
    pub fn new(flows: usize) -> Self {
        Self { served: vec![0.0; flows], clock: 0.0 }
    }

    pub fn add_flow(&mut self) {
        self.served.push(0.0);
    }

    fn start(&self, flow: usize) -> f64 {
        self.served[flow].max(self.clock)
    }

    /// Whose turn it is. The first of equals wins.
    pub fn next(&self, waiting: impl Iterator<Item = usize>) -> Option<usize> {
        waiting.min_by(|&a, &b| self.start(a).total_cmp(&self.start(b)))
    }

    pub fn charge(&mut self, flow: usize, service: f64) {
        self.clock = self.start(flow);
        self.served[flow] = self.clock + service;
    }
}
