//! Places in the runtime, which are given up when the last node that uses them is gone.
//!
//! A request holds its node, a node its processors, and a processor's executor its models. So what a reload replaces
//! serves on until its last request has ended, and no longer.

use std::sync::Arc;

use batchd_core::{ModelId, ProcessorId, scheduler::FunctionRules};

use crate::value::{Input, Output};

pub type Runtime = batchd_core::Runtime<Input, Output>;

pub struct Lease {
    pub id: usize,
    runtime: Arc<Runtime>,
    give_up: fn(&Runtime, usize),
}

impl Lease {
    pub fn of_new_model(runtime: &Arc<Runtime>, name: &str, rules: Option<FunctionRules<Input>>) -> Arc<Self> {
        let id: ModelId = runtime.add_model(name, rules);
        Arc::new(Self { id, runtime: runtime.clone(), give_up: Runtime::remove_model })
    }

    pub fn of_processor(runtime: &Arc<Runtime>, id: ProcessorId) -> Arc<Self> {
        Arc::new(Self { id, runtime: runtime.clone(), give_up: Runtime::dismiss })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        (self.give_up)(&self.runtime, self.id);
    }
}
