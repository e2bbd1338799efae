//! What a request holds at its far side, and gives back however it ends.

use std::{sync::Arc, time::Instant};

use super::{Detour, FarSide, Fate, Fault, circuit::Pass};

/// A place among the requests in flight.
pub struct Slot {
    detour: Arc<Detour>,
    pass: Pass,
    /// Whether its request has been sent, and has not ended.
    is_open: bool,
}

impl Slot {
    pub fn take(detour: &Arc<Detour>) -> Result<Self, Fate> {
        let pass = detour.far_side.circuit.lock().enter(Instant::now())?;
        Ok(Self { detour: detour.clone(), pass, is_open: false })
    }

    pub fn open(&mut self) {
        self.is_open = true;
    }

    pub fn close(mut self, fault: Option<&Fault>) {
        let Detour { far_side, model, .. } = &*self.detour;
        self.is_open = false;
        far_side.circuit.lock().note_ending(&self.pass, fault, Instant::now());
        self.detour.count(fault.map_or(Fate::Succeeded, Fault::fate));
        fault.into_iter().for_each(|fault| far_side.warn(&model.name, fault));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let circuit = &self.detour.far_side.circuit;
        if self.is_open {
            circuit.lock().note_abandonment(&self.pass, Instant::now());
            self.detour.count(Fate::Abandoned);
        }
        circuit.lock().leave(&self.pass);
    }
}

/// An ID's entry in [`FarSide::away`].
pub struct Away(Arc<FarSide>, Arc<str>);

impl Away {
    pub fn new(far_side: &Arc<FarSide>, id: &Arc<str>) -> Self {
        far_side.away.lock().push(id.clone());
        Self(far_side.clone(), id.clone())
    }
}

impl Drop for Away {
    fn drop(&mut self) {
        let mut ids = self.0.away.lock();
        if let Some(place) = ids.iter().position(|id| Arc::ptr_eq(id, &self.1)) {
            ids.swap_remove(place);
        }
    }
}
