//! The scheduler's rules, in virtual time.

mod against_others;
mod forecast;
mod functions;
mod memory;
mod properties;
mod recovery;
mod sim;

use batchd_core::Code;
use sim::{BAD_COST, Device, Launch, Sim, ms};

fn usual(launches: &[Launch], measure: impl Fn(&Launch) -> u64) -> u64 {
    let mut values: Vec<_> = launches.iter().map(measure).collect();
    values.sort_unstable();
    values[values.len() / 2]
}

fn sizes(sim: &Sim) -> Vec<usize> {
    sim.launches.iter().map(|launch| launch.inputs.len()).collect()
}

mod measure {
    use super::*;

    #[test]
    fn real_batches_correct_a_misleading_warm_up() {
        for (believed, real, best) in [(Device::cpu(), Device::gpu(), 8192), (Device::gpu(), Device::cpu(), 256)] {
            let mut sim = Sim::new([believed]);
            sim.devices[0].time = real.time;
            for round in 0..2000 {
                sim.submit(&vec![16; 1000 + round]);
                sim.run_until_idle();
                sim.launches.clear();
                sim.ended.clear();
                if sim.chosen_cost(0) == best {
                    break;
                }
            }
            assert_eq!(sim.chosen_cost(0), best);
        }
    }

    #[test]
    fn a_machine_that_slows_down_or_is_noisy_keeps_its_batch_size() {
        let (mut sim, mut rng) = (Sim::new([Device::cpu()]), fastrand::Rng::with_seed(1));
        sim.devices[0].time = Box::new(move |cost| (0.3 + 0.03 * cost as f64) * (2.9 + 0.2 * rng.f64()));
        sim.submit(&[16; 50_000]);
        sim.run_until_idle();
        assert_eq!(usual(&sim.launches, Launch::cost), 256);
    }

    #[test]
    fn with_no_warm_up_batches_start_at_one_item_and_double_while_that_pays() {
        let mut sim = Sim::new([Device::cold(64, |items| 10.0 + 0.01 * items as f64)]);
        sim.submit(&[1; 1000]);
        sim.run_until_idle();
        let mut growth = sizes(&sim)[..14].to_vec();
        growth.dedup();
        assert_eq!(growth, [1, 2, 4, 8, 16, 32, 64]);
    }

    #[test]
    fn a_slow_function_that_gains_nothing_runs_one_item_at_a_time_with_none_staged() {
        let mut sim = Sim::new([Device::cold(64, |items| 500.0 * items as f64)]);
        sim.submit(&[1; 200]);
        sim.run_until_idle();
        let probes = sizes(&sim).iter().filter(|&&size| size > 1).count();
        assert!((2..10).contains(&probes), "{:?}", sizes(&sim));
        assert!(sim.launches.iter().all(|launch| !launch.staged && launch.inputs.len() <= 2));
    }

    #[test]
    fn erratic_timing_leaves_the_size_to_sharing() {
        let erratic = |seed| {
            let mut rng = fastrand::Rng::with_seed(seed);
            Device::cold(64, move |_| if rng.u8(..4) == 0 { 900.0 } else { 3.0 })
        };
        let mut sim = Sim::new([erratic(1), erratic(2)]);
        sim.submit(&[1; 3000]);
        sim.run_until_idle();
        sim.launches.clear();
        sim.submit(&[1; 41]);
        sim.run_for(ms(0.0));
        assert_eq!(sizes(&sim), [21, 20]);
    }
}

mod size {
    use super::*;

    #[test]
    fn each_device_gets_the_smallest_batch_that_is_nearly_its_best() {
        for (device, expected) in [(Device::cpu(), 256), (Device::gpu(), 8192)] {
            let mut sim = Sim::new([device]);
            sim.submit(&[16; 20_000]);
            sim.run_until_idle();
            assert_eq!(usual(&sim.launches, Launch::cost), expected);
        }
    }

    #[test]
    fn no_batch_is_under_the_least_cost_and_they_shrink_while_short_requests_pass() {
        for (mut device, least, expected, hurried) in [(Device::cpu(), 512, 512, 512), (Device::gpu(), 512, 8192, 4096)]
        {
            device.profile.curve = device.profile.curve.with_least_cost(least);
            let mut sim = Sim::new([device]);
            sim.submit(&[16; 50_000]);
            sim.run_for(ms(100.0));
            assert!(
                usual(&sim.launches, Launch::cost) == expected
                    && sim.launches.iter().all(|launch| launch.cost() >= least)
            );
            for round in 0..40 {
                let short = sim.submit(&[16]);
                sim.run_until_ended(short);
                assert!(round < 2 || sim.launches.iter().all(|launch| launch.cost() <= hurried));
                sim.launches.clear();
                sim.run_for(ms(0.1));
            }
        }
    }

    #[test]
    fn the_configured_maximum_holds() {
        let mut device = Device::gpu();
        device.profile.max_items = 5;
        let mut sim = Sim::new([device]);
        sim.submit(&[16; 502]);
        sim.run_until_idle();
        assert_eq!(sizes(&sim), [vec![5; 100], vec![2]].concat());
    }

    #[test]
    fn an_item_over_the_batch_budget_runs_alone_and_blocks_nobody() {
        let mut sim = Sim::new([Device::cpu()]);
        let jobs = [sim.submit(&[10, 2 * sim::MAX_COST, 10]), sim.submit(&[10])];
        sim.run_until_idle();
        assert_eq!(jobs.map(|job| sim.error(job)), [None, None]);
        assert_eq!(sim.launches.iter().map(Launch::cost).collect::<Vec<_>>(), [10, 10, 2 * sim::MAX_COST, 10]);
    }
}

mod never_idle {
    use super::*;

    #[test]
    fn a_lone_item_starts_at_once() {
        let mut sim = Sim::new([Device::cpu()]);
        let job = sim.submit(&[10]);
        sim.run_until_idle();
        let served = sim.ended[&job].1.as_ref().unwrap();
        assert_eq!(
            (served.queue_time, served.batch_time, &served.processors[..]),
            (ms(0.0), ms(0.3 + 0.03 * 10.0), &[0][..])
        );
    }

    #[test]
    fn the_next_batch_is_chosen_late_but_before_the_device_is_free() {
        let mut sim = Sim::new([Device::cpu()]);
        sim.submit(&[16; 16]);
        sim.run_for(ms(1.0));
        let early = sim.submit(&[10]);
        sim.run_for(ms(6.0));
        let late = sim.submit(&[10]);
        sim.run_until_idle();
        let second = &sim.launches[1];
        assert_eq!(second.inputs.iter().map(|input| input.job).collect::<Vec<_>>(), [early, late]);
        assert!(second.staged && second.at > ms(7.5));
        assert_eq!(sim.devices[0].busy, sim.elapsed());
    }
}

mod share {
    use super::*;

    #[test]
    fn equal_free_processors_divide_a_small_backlog() {
        for (waiting, expected) in [(10, vec![4, 3, 3]), (9, vec![3, 3, 3]), (2, vec![1, 1])] {
            let mut sim = Sim::new([Device::gpu(), Device::gpu(), Device::gpu()]);
            sim.submit(&vec![100; waiting]);
            sim.run_until_idle();
            assert_eq!(sizes(&sim), expected);
            assert!(sim.launches.iter().enumerate().all(|(device, launch)| launch.device == device));
        }
    }

    #[test]
    fn a_slow_processor_takes_only_what_it_would_finish_sooner() {
        let finish = |devices: Vec<Device>, items| {
            let mut sim = Sim::new(devices);
            sim.submit(&vec![200; items]);
            sim.run_until_idle();
            (sim.ended_at(0), sim.launches.iter().filter(|launch| launch.device == 0).count())
        };
        let both = |items| finish(vec![Device::cpu(), Device::gpu()], items);
        let alone = |items| finish(vec![Device::gpu()], items).0;
        assert_eq!(both(10), (alone(10), 0));
        let (time, slow_batches) = both(5000);
        assert!(slow_batches > 100 && time < alone(5000).mul_f64(0.98), "{time:?} {slow_batches}");
    }

    #[test]
    fn a_slow_processor_steps_in_when_the_fast_one_stalls() {
        let mut sim = Sim::new([Device::cpu(), Device::gpu()]);
        sim.devices[1].time = Box::new(|_| 60_000.0);
        sim.submit(&[200]);
        sim.run_for(ms(0.1));
        let next = sim.submit(&[200]);
        sim.run_for(ms(50.0));
        assert_eq!(sim.ended[&next].1.as_ref().unwrap().processors[..], [0]);
    }
}

mod fairness {
    use super::*;

    #[test]
    fn a_short_request_passes_bulk_work_of_its_own_model_or_another() {
        for model in [0, 1] {
            let mut sim = Sim::new([Device::cpu()]);
            (0..50).for_each(|_| _ = sim.submit(&[150; 16]));
            sim.run_for(ms(100.0));
            let short = sim.submit_with(model, &[15], None, false);
            sim.run_until_ended(short);
            assert!(sim.ended_at(short) < ms(120.0), "{:?}", sim.ended_at(short));
        }
    }

    #[test]
    fn a_steady_caller_of_short_requests_never_waits_behind_a_larger_batch_than_usual() {
        let mut sim = Sim::new([Device::cpu()]);
        sim.submit(&[16; 50_000]);
        for _ in 0..200 {
            let (sent, short) = (sim.elapsed(), sim.submit(&[16]));
            sim.run_until_ended(short);
            // One batch of 256 takes 8 ms, and its own 0.8.
            assert!(sim.elapsed() - sent < ms(9.0), "{:?}", sim.elapsed() - sent);
            sim.run_for(ms(0.1));
        }
    }

    #[test]
    fn equal_requests_are_served_in_order_and_not_interleaved() {
        let mut sim = Sim::new([Device::cpu()]);
        (0..20).for_each(|_| _ = sim.submit(&[150; 16]));
        sim.run_until_idle();
        let order = sim.launches.iter().flat_map(|launch| &launch.inputs).map(|input| (input.job, input.index));
        assert!(order.is_sorted());
    }

    #[test]
    fn a_flood_of_short_requests_starves_neither_a_large_one_nor_another_model() {
        for model in [0, 1] {
            let mut sim = Sim::new([Device::cpu()]);
            (0..20_000).for_each(|_| _ = sim.submit(&[15]));
            sim.run_for(ms(500.0));
            // By itself it would take about a second.
            let large = sim.submit_with(model, &[150; 200], None, false);
            sim.run_until_ended(large);
            assert!((ms(2300.0)..ms(2600.0)).contains(&sim.ended_at(large)), "{:?}", sim.ended_at(large));
        }
    }
}

mod waste_nothing {
    use super::*;

    #[test]
    fn cancelled_and_expired_work_never_reaches_the_device() {
        let mut sim = Sim::new([Device::cpu()]);
        sim.submit(&[1000]);
        sim.run_for(ms(1.0));
        let [cancelled, expired, wanted] =
            [None, Some(ms(5.0)), Some(ms(50.0))].map(|timeout| sim.submit_with(0, &[10], timeout, false));
        sim.cancel(cancelled);
        sim.run_until_idle();
        assert_eq!(sim.error(cancelled), Some((Code::Cancelled, None)));
        assert_eq!(sim.error(expired), Some((Code::DeadlineExceeded, None)));
        assert_eq!((sim.error(wanted), sizes(&sim)), (None, vec![1, 1]));
    }

    #[test]
    fn the_rest_of_a_failed_request_does_not_run_unless_it_is_partial() {
        for (partial, error) in [(false, Some((Code::InferenceFailed, Some(1)))), (true, None)] {
            let mut sim = Sim::new([Device::cpu()]);
            let job = sim.submit_with(0, &[&[16, BAD_COST], &[16; 998][..]].concat(), None, partial);
            sim.run_until_idle();
            assert_eq!(sim.error(job), error);
            assert_eq!(sizes(&sim).iter().sum::<usize>() == 1000, partial);
        }
    }
}

#[test]
fn an_item_that_keeps_killing_its_processor_fails_alone() {
    let mut sim = Sim::new([Device::cpu()]);
    let jobs = [sim.submit(&[10]), sim.submit(&[11]), sim.submit(&[12])];
    let mut deaths = 0;
    while sim.ended.len() < jobs.len() {
        sim.run_for(ms(0.1));
        if sim.devices[0].running_inputs().iter().any(|input| input.cost == 11) {
            sim.kill(0);
            sim.bring_up(0);
            deaths += 1;
        }
    }
    assert_eq!(jobs.map(|job| sim.error(job)), [None, Some((Code::ProcessorCrashed, Some(0))), None]);
    assert_eq!(deaths, 5, "two to halve the batch, and three alone");
}
