//! A linear layer: its inputs brought to the format of its weights, and multiplied.

use candle_core::{Result, Tensor};
use parking_lot::Mutex;

use super::{
    Cpu, Products,
    isa::{Machine, with_machine},
    op,
    panels::{Panels, Rows, Words},
    quantize::{LARGEST_ACTIVATION, LARGEST_WEIGHT, QuantizedRows, words_for},
    rotate::{Balance, Moments},
};
use crate::{Activation, Weight, Window, weight::matrix_dims};

pub struct PackedLinear {
    cpu: Cpu,
    inputs: usize,
    matrix: Matrix,
    /// The other of its two forms, while one is being chosen.
    spare: Option<Matrix>,
    seen: Option<Mutex<Moments>>,
}

struct Matrix {
    panels: Panels,
    /// At 8 bits.
    balance: Option<Balance>,
}

fn with_rows<M: Machine, R>(
    machine: M,
    format: Words,
    (values, width): (&[f32], usize),
    range: f32,
    work: impl FnOnce(&Rows) -> R,
) -> R {
    let rows = values.len() / width;
    match format {
        Words::F32 => work(&Rows { words: values, units: &vec![1.0; rows], origins: &vec![0; rows] }),
        _ => work(&QuantizedRows::new(machine, values, width, range, format == Words::CrossedInt16).rows()),
    }
}

impl PackedLinear {
    pub(crate) fn new(cpu: Cpu, weights: &[&Weight], bias: Vec<f32>) -> Result<Self> {
        let inputs = matrix_dims(weights[0])?.1;
        let (format, steps) = match cpu.products() {
            Products::F32 => (Words::F32, inputs),
            Products::Int16 if cpu.crosses => (Words::CrossedInt16, words_for(inputs)),
            Products::Int16 => (Words::Int16, inputs.div_ceil(2)),
        };
        let mut panels = with_machine!(cpu, |machine| Panels::new(machine, format, steps, bias));
        for weight in weights {
            let values = weight.read()?.reshape((weight.dims()[0], inputs))?.flatten_all()?.to_vec1::<f32>()?;
            let push = |rows: &Rows| panels.push(rows);
            with_machine!(cpu, |machine| with_rows(machine, format, (&values, inputs), LARGEST_WEIGHT, push));
        }
        Ok(Self { cpu, inputs, matrix: Matrix { panels, balance: None }, spare: None, seen: None })
    }

    pub fn weight_count(&self) -> usize {
        self.inputs * self.matrix.panels.bias().len()
    }

    /// From now on, it notes the range of its inputs. For the same result every time, give it one batch at a time.
    pub fn watch_inputs(&mut self) {
        self.seen = Some(Mutex::new(Moments::new(self.inputs)));
    }

    /// Makes an 8-bit form that suits the inputs that it has watched, and uses that. It must be at 16 bits.
    pub fn make_int8(&mut self) {
        assert!(self.reads_windows(), "only 16-bit weights are brought to 8");
        let seen = self.seen.take().map_or_else(|| Moments::new(self.inputs), Mutex::into_inner);
        let (weights, mut bias) = (self.matrix.panels.unpack(self.inputs), self.matrix.panels.bias().to_vec());
        let [of_inputs, of_weights] = Balance::pair(&seen, &weights, &mut bias);
        let panels = with_machine!(self.cpu, |machine| {
            let rows = of_weights.weights(machine, &weights);
            let mut panels = Panels::new(machine, Words::Int8, rows.words.len() / bias.len(), bias);
            panels.push(&rows.rows());
            panels
        });
        self.spare = Some(std::mem::replace(&mut self.matrix, Matrix { panels, balance: Some(of_inputs) }));
    }

    /// Chooses between its forms, if it has both.
    pub fn use_int8(&mut self, wanted: bool) {
        if let Some(spare) = self.spare.as_mut().filter(|spare| spare.balance.is_some() == wanted) {
            std::mem::swap(spare, &mut self.matrix);
        }
    }

    pub fn drop_unused_form(&mut self) {
        (self.spare, self.seen) = (None, None);
    }

    /// Whether it can read the rows of a convolution straight from its images.
    pub(crate) fn reads_windows(&self) -> bool {
        matches!(self.matrix.panels.format, Words::Int16 | Words::CrossedInt16)
    }

    /// With a `window`, `x` is images, and the rows that are multiplied are their windows.
    pub(crate) fn forward(
        &self,
        x: &Tensor,
        window: Option<&Window>,
        residual: Option<&Tensor>,
        activation: Activation,
    ) -> Result<Tensor> {
        let Matrix { panels, balance } = &self.matrix;
        let ((rows, inputs), outputs) =
            (window.map_or(x.dims2(), |window| window.unfolded_shape(x))?, panels.bias().len());
        if inputs != self.inputs || residual.is_some_and(|residual| residual.dims() != [rows, outputs]) {
            candle_core::bail!("a linear layer of {} by {outputs} got {inputs} and {residual:?}", self.inputs);
        }
        op::apply("linear", (rows, outputs), x, residual, |x, residual| {
            self.seen.iter().for_each(|seen| seen.lock().add(x));
            with_machine!(self.cpu, |machine| {
                let multiply = |rows: &Rows| panels.multiply(machine, rows, residual, activation);
                match (window, balance) {
                    (Some(window), _) => {
                        multiply(&QuantizedRows::of_windows(machine, x, window, self.cpu.crosses).rows())
                    }
                    (_, Some(balance)) => multiply(&balance.activations(machine, x).rows()),
                    _ => with_rows(machine, panels.format, (x, inputs), LARGEST_ACTIVATION, multiply),
                }
            })
        })
    }
}
