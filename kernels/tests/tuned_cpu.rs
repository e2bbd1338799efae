//! Each tuned CPU form against its plain twin, on every instruction set that this machine has.

mod cases;
mod support;

use batchd_kernels::*;
use candle_core::{Device, Tensor};
use fastrand::Rng;

use support::*;

/// Every tuned backend, with the error that its products may make on values of about 1.
fn tuned() -> impl Iterator<Item = (Backend, f32)> {
    InstructionSet::available().into_iter().flat_map(|set| {
        [(Products::F32, 1e-5), (Products::Int16, 2e-3)]
            .map(|(products, tolerance)| (Backend::Cpu(Cpu::new(set, products).unwrap()), tolerance))
    })
}

#[test]
fn linear_matches_at_the_edges_of_tiles_panels_and_blocks() {
    let mut rng = Rng::with_seed(1);
    for (inputs, outputs) in [(1, 1), (31, 7), (32, 16), (33, 63), (64, 64), (130, 65), (1536, 130)] {
        let parts = [
            (weight(random(&mut rng, &[outputs, inputs], (inputs as f32).powf(-0.5))), None),
            (weight(random(&mut rng, &[3, inputs], 0.01)), Some(weight(random(&mut rng, &[3], 1.0)))),
        ];
        for rows in [1, 2, 3, 4, 5, 6, 7, 13, 97] {
            let x = random(&mut rng, &[rows, inputs], 1.0);
            let run =
                |backend: &Backend| Linear::new(backend, &parts, Activation::Identity).unwrap().forward(&x).unwrap();
            let expected = run(&PLAIN);
            for (backend, tolerance) in tuned().chain([(Backend::Reference, 0.0)]) {
                assert_close(&run(&backend), &expected, tolerance, &format!("{backend} {rows}x{inputs}x{outputs}"));
            }
        }
    }
}

#[test]
fn crossing_changes_no_bit_even_where_sums_wrap_or_values_are_at_their_limits() {
    let mut rng = Rng::with_seed(8);
    for (inputs, outputs) in [(95, 5), (96, 48), (97, 49), (384, 96), (1000, 33)] {
        let mut rows = |count| {
            let spiky = random(&mut rng, &[count, inputs], 1.0);
            let spiky = (spiky.abs().unwrap().powf(60.0).unwrap() * spiky).unwrap();
            Tensor::cat(
                &[
                    spiky,
                    random(&mut rng, &[count, inputs], 1.0),
                    Tensor::ones((count, inputs), candle_core::DType::F32, &Device::Cpu).unwrap(),
                ],
                0,
            )
            .unwrap()
        };
        let (weights, x) = (rows(outputs), rows(5));
        let x = Tensor::cat(&[&x, &weights, &weights.roll(32, 1).unwrap(), &weights.roll(-32, 1).unwrap()], 0).unwrap();
        for set in InstructionSet::available() {
            let [plain, crossed] = [false, true].map(|crosses| {
                let backend = Backend::Cpu(Cpu::new(set, Products::Int16).unwrap().crossing(crosses));
                values(
                    &Linear::new(&backend, &[(weight(weights.clone()), None)], Activation::Identity)
                        .unwrap()
                        .forward(&x)
                        .unwrap(),
                )
            });
            assert!(plain == crossed, "{set} {inputs}x{outputs}");
        }
    }
}

#[test]
fn eight_bits_stay_near_despite_outliers_and_offsets_and_can_be_undone() {
    let mut rng = Rng::with_seed(9);
    for (inputs, outputs) in [(20, 7), (128, 64), (130, 65), (1536, 48)] {
        let parts = [(
            weight(random(&mut rng, &[outputs, inputs], (inputs as f32).powf(-0.5))),
            Some(weight(random(&mut rng, &[outputs], 1.0))),
        )];
        let offsets =
            Tensor::from_iter((0..inputs).map(|channel| if channel == 3 { 200f32 } else { 5.0 }), &Device::Cpu)
                .unwrap();
        let [seen, x] = [50, 13].map(|rows| random(&mut rng, &[rows, inputs], 1.0).broadcast_add(&offsets).unwrap());
        let spoilt =
            Tensor::from_iter((0..inputs).map(|channel| if channel == 9 { f32::NAN } else { 1.0 }), &Device::Cpu)
                .unwrap();
        for set in InstructionSet::available() {
            let mut linear =
                Linear::new(&Backend::Cpu(Cpu::new(set, Products::Int16).unwrap()), &parts, Activation::Identity)
                    .unwrap();
            let wide = linear.forward(&x).unwrap();
            linear.packed_mut().unwrap().watch_inputs();
            linear.forward(&seen).unwrap();
            linear.packed_mut().unwrap().make_int8();
            let narrow = linear.forward(&x).unwrap();
            let error = values(&(&narrow - &wide).unwrap().abs().unwrap()).into_iter().fold(0.0, f32::max);
            assert!(1e-4 < error && error < 0.02, "{set} {inputs}x{outputs}: {error}");
            assert!(values(&linear.forward(&spoilt.unsqueeze(0).unwrap()).unwrap()).iter().all(|value| value.is_nan()));
            linear.packed_mut().unwrap().use_int8(false);
            assert_eq!(values(&linear.forward(&x).unwrap()), values(&wide));
        }
    }
}

#[test]
fn activations_match_closely_enough_to_tell_exact_gelu_from_its_tanh_form() {
    use Activation::*;
    let x = (Tensor::arange(-3000f32, 3000.0, &Device::Cpu).unwrap() / 100.0).unwrap().unsqueeze(1).unwrap();
    let parts = [(weight(Tensor::new(&[[1f32]], &Device::Cpu).unwrap()), None)];
    for activation in [Identity, Gelu, GeluTanh, Relu, Silu, Sigmoid, Tanh] {
        let run = |backend: &Backend| Linear::new(backend, &parts, activation).unwrap().forward(&x).unwrap();
        for (backend, _) in tuned() {
            assert_close(&run(&backend), &run(&PLAIN), 3e-6, &format!("{backend} {activation:?}"));
        }
    }
}

#[test]
fn sixteen_bit_sums_do_not_overflow_on_parallel_rows() {
    let mut rng = Rng::with_seed(2);
    for inputs in [2, 3, 384, 16_384] {
        let constant = Tensor::full(7f32, (1, inputs), &Device::Cpu).unwrap();
        let outliers = random(&mut rng, &[1, inputs], 2.0).sqr().unwrap().powf(8.0).unwrap();
        let rows = Tensor::cat(&[constant.neg().unwrap(), constant, outliers], 0).unwrap();
        let parts = [(weight(rows.clone()), None)];
        let run =
            |backend: &Backend| Linear::new(backend, &parts, Activation::Identity).unwrap().forward(&rows).unwrap();
        for (backend, _) in tuned() {
            assert_close(&run(&backend), &run(&PLAIN), 0.01, &format!("{backend} {inputs}"));
        }
    }
}

#[test]
fn a_row_of_zeros_gives_the_bias_and_a_row_that_is_not_finite_spoils_only_itself() {
    let mut rng = Rng::with_seed(3);
    let bias = random(&mut rng, &[5], 1.0);
    let parts = [(weight(random(&mut rng, &[5, 2], 1.0)), Some(weight(bias.clone())))];
    let x = Tensor::new(&[[f32::NAN, 1.0], [0.0, 0.0], [1.0, f32::INFINITY]], &Device::Cpu).unwrap();
    for (backend, _) in tuned() {
        let rows = Linear::new(&backend, &parts, Activation::Gelu).unwrap().forward(&x).unwrap();
        assert_close(&rows.get(1).unwrap(), &bias.gelu_erf().unwrap(), 3e-6, &backend.to_string());
        for spoilt in [0, 2] {
            assert!(values(&rows.get(spoilt).unwrap()).iter().all(|value| !value.is_finite()), "{backend}");
        }
    }
}

#[test]
fn attention_matches_at_the_edges_of_blocks_and_with_sharp_scores() {
    let mut rng = Rng::with_seed(4);
    let sequences = batch(&PLAIN, &[1, 2, 5, 6, 7, 15, 16, 17, 31, 32, 33, 49, 130, 1025]);
    for (heads, head_size, size) in [(1, 1, 1.0), (3, 8, 1.0), (2, 26, 1.0), (2, 32, 1.0), (2, 64, 1.0), (1, 40, 9.0)] {
        let qkv = random(&mut rng, &[sequences.ids.elem_count(), 3 * heads * head_size], size);
        let run = |backend: &Backend| {
            Attention::new(backend, heads, head_size, Pattern::FULL).unwrap().forward(&qkv, &sequences).unwrap()
        };
        let expected = run(&PLAIN);
        for (backend, tolerance) in tuned() {
            assert_close(
                &run(&backend),
                &expected,
                tolerance / 2.0 * size * size,
                &format!("{backend} {heads}x{head_size}"),
            );
        }
    }
}

#[test]
fn attention_that_is_spread_evenly_neither_overflows_nor_drifts() {
    for length in [8, 9, 1000, 1024, 6000] {
        let qkv = Tensor::full(3f32, (length, 3 * 2), &Device::Cpu).unwrap();
        for (backend, tolerance) in tuned() {
            let mixed = Attention::new(&backend, 1, 2, Pattern::FULL)
                .unwrap()
                .forward(&qkv, &batch(&backend, &[length]))
                .unwrap();
            assert_close(&mixed, &qkv.narrow(1, 0, 2).unwrap(), tolerance, &format!("{backend} {length}"));
        }
    }
}

#[test]
fn add_and_normalize_matches() {
    let mut rng = Rng::with_seed(5);
    for (rows, width) in [(1, 3), (2, 15), (70, 16), (3, 65), (9, 384)] {
        let [scale, bias] = [(); 2].map(|()| weight(random(&mut rng, &[width], 1.0)));
        let [x, residual] = [(); 2].map(|()| (random(&mut rng, &[rows, width], 1.0) + 3.0).unwrap());
        let run = |backend: &Backend| {
            LayerNorm::new(backend, &scale, Some(&bias), 1e-5, Centre::Mean)
                .unwrap()
                .add_and_normalize(&x, Some(&residual))
                .unwrap()
        };
        for (backend, _) in tuned() {
            assert_close(&run(&backend), &run(&PLAIN), 1e-5, &format!("{backend} {rows}x{width}"));
        }
    }
}

#[test]
fn look_up_matches_and_refuses_an_id_past_the_table() {
    let table = weight(random(&mut Rng::with_seed(6), &[2050, 33], 1.0));
    let run = |backend: &Backend, ids: &[u32]| {
        Embedding::new(backend, &table).unwrap().look_up(&Tensor::new(ids, &Device::Cpu).unwrap(), None)
    };
    let ids = [0, 2049, 1023, 1024, 7, 7];
    for (backend, _) in tuned().chain([(Backend::Reference, 0.0)]) {
        assert_close(&run(&backend, &ids).unwrap(), &run(&PLAIN, &ids).unwrap(), 1e-4, &backend.to_string());
        assert!(run(&backend, &[2050]).is_err(), "{backend}");
    }
}

#[test]
fn pooling_gives_the_values_worked_out_by_hand() {
    use PoolingMode::*;
    let hidden = Tensor::new(&[[9f32], [8.0], [1.0], [5.0], [2.0], [4.0]], &Device::Cpu).unwrap();
    let texts =
        [(1, 3), (5, 1)].map(|(length, not_pooled)| Tokens { ids: vec![0; length], not_pooled, ..Tokens::default() });
    let batch = Batch::new(&PLAIN, &texts).unwrap();
    let expected = Tensor::new(&[[9f32; 6], [1.0, 5.0, 3.0, 6.0, 45.0 / 14.0, 4.0]], &Device::Cpu).unwrap();
    for (backend, _) in tuned().chain([(PLAIN, 0.0)]) {
        let pooling = Pooling::new(&backend, &[Cls, Max, Mean, MeanSqrtLenTokens, WeightedMean, LastToken]).unwrap();
        assert_close(&pooling.forward(&hidden, &batch).unwrap(), &expected, 1e-6, &backend.to_string());
    }
}

#[test]
fn groups_hold_every_item_once_and_in_order() {
    let mut rng = Rng::with_seed(7);
    for (backend, _) in tuned() {
        let texts = texts(&Vec::from_iter((0..rng.usize(1..200)).map(|_| rng.usize(1..500))));
        let pooling = Pooling::new(&backend, &[PoolingMode::Max]).unwrap();
        let own_id =
            |batch: &Batch| pooling.forward(&batch.ids.to_dtype(candle_core::DType::F32)?.unsqueeze(1)?, batch);
        let ids = Runner::new(&backend, 1).unwrap().start(&texts, own_id).unwrap().finish().unwrap().concat();
        assert_eq!(ids, Vec::from_iter((0..texts.len()).map(|index| index as f32)));
    }
}

#[test]
fn each_case_of_the_other_families_matches() {
    for case in cases::all() {
        let expected = case.run(&PLAIN, |_, x| x.clone()).unwrap();
        for (backend, tolerance) in tuned() {
            assert_close(
                &case.run(&backend, |_, x| x.clone()).unwrap(),
                &expected,
                2.0 * tolerance,
                &format!("{backend} {}", case.name),
            );
        }
    }
}
