//! Processors that hang, die, stay away and come back.

use batchd_core::{
    Code, Error,
    scheduler::{Comeback, Presence},
};

use super::{
    sim::{Device, FUNCTION, RETRY_FOR, Sim, ms},
    sizes,
};

fn standby() -> Device {
    let mut device = Device::cpu();
    device.stands_in_for = vec![0, 1];
    device
}

/// Runs until every job has ended, and ends any processor whose batch `is_fatal`. It gives each comeback.
fn run_with_deaths(sim: &mut Sim, code: Code, is_fatal: impl Fn(&[super::sim::Input]) -> bool) -> Vec<Comeback> {
    let mut comebacks = Vec::new();
    while sim.ended.len() < sim.jobs.len() {
        sim.run_for(ms(0.1));
        for id in 0..sim.devices.len() {
            if is_fatal(sim.devices[id].running_inputs()) {
                comebacks.push(sim.take_down(id, Some(Error::new(code, "it died"))));
                assert!(sim.is_healthy(sim.jobs[0].1[0].model));
                sim.bring_up(id);
            }
        }
    }
    comebacks
}

#[test]
fn any_number_of_deadly_items_count_against_no_device() {
    for together in [1, 20] {
        let mut sim = Sim::new([Device::gpu(), Device::gpu()]);
        for _ in 0..10 {
            let jobs: Vec<_> = (0..together).map(|_| [sim.submit(&[10; 50]), sim.submit(&[11])]).collect();
            let comebacks =
                run_with_deaths(&mut sim, Code::ProcessorCrashed, |batch| batch.iter().any(|input| input.cost == 11));
            assert!(!comebacks.contains(&Comeback::Withdrawn));
            assert!(
                jobs.iter()
                    .all(|jobs| jobs.map(|job| sim.error(job)) == [None, Some((Code::ProcessorCrashed, Some(0)))])
            );
        }
    }
}

#[test]
fn a_device_that_keeps_dying_is_withdrawn_unless_it_is_the_only_one() {
    for (devices, fifth) in [
        (vec![Device::gpu(), Device::gpu()], Comeback::Withdrawn),
        (vec![Device::gpu(), standby()], Comeback::Withdrawn),
        (vec![Device::cpu()], Comeback::AfterBackOff),
    ] {
        let mut sim = Sim::new(devices);
        let mut die = |after| {
            sim.run_for(ms(after));
            let comeback = sim.kill(0);
            sim.bring_up(0);
            comeback
        };
        assert_eq!([1e3; 4].map(&mut die), [Comeback::AfterBackOff; 4]);
        assert_eq!([1e3, 601e3].map(&mut die), [fifth, Comeback::AfterBackOff]);
    }
}

#[test]
fn a_standby_takes_over_from_the_last_processor_and_hands_back() {
    let mut sim = Sim::new([Device::gpu(), Device::gpu(), standby()]);
    for gpu in [0, 1] {
        sim.kill(gpu);
        assert!(!sim.scheduler.call_up(2));
        sim.give_up_on(gpu);
    }
    assert!(!sim.scheduler.has_no_processor(0) && !sim.is_healthy(0) && sim.scheduler.call_up(2));
    sim.bring_up(2);
    let job = sim.submit(&[16; 1000]);
    sim.run_for(ms(20.0));
    sim.bring_up(1);
    sim.launches.clear();
    sim.run_until_idle();
    assert!(sim.error(job).is_none() && sim.launches.iter().all(|launch| launch.device == 1));
    sim.take_down(2, None);
    assert!(!sim.scheduler.call_up(2) && sim.scheduler.presence(2) == Presence::Dormant);
}

#[test]
fn with_no_processor_callers_are_refused_and_submitted_work_waits_past_retry_for() {
    let mut sim = Sim::new([Device::function(|_| 1.0)]);
    sim.kill(0);
    let (waiting, submitted) = (sim.call(".", false, false), sim.call(".", false, true));
    assert!(sim.ended.is_empty() && !sim.is_healthy(FUNCTION));
    sim.give_up_on(0);
    sim.run_for(2 * RETRY_FOR);
    sim.give_up_on(0);
    let late = sim.call(".", false, false);
    assert_eq!([waiting, late].map(|job| sim.error(job)), [Some((Code::Unavailable, None)); 2]);
    sim.bring_up(0);
    sim.run_until_idle();
    assert_eq!(sim.error(submitted), None);
}

#[test]
fn an_item_that_hangs_costs_three_timeouts_however_large_its_batch() {
    let mut sim = Sim::with_rules([Device::function(|_| 1.0)], Some(ms(0.0)), true);
    let job = sim.call(&format!("{0}x{0}", ".".repeat(30)), false, false);
    let timeouts = run_with_deaths(&mut sim, Code::TimedOut, |batch| batch.iter().any(|input| input.poison));
    assert_eq!((timeouts.len(), sim.error(job)), (3, Some((Code::TimedOut, Some(30)))));

    sim.call(&".".repeat(64), false, false);
    sim.run_until_idle();
    assert_eq!(sizes(&sim).last(), Some(&64));
}

#[test]
fn batches_stay_below_a_size_that_runs_out_of_time_or_memory() {
    for code in [Code::TimedOut, Code::OutOfMemory] {
        let mut sim = Sim::new([Device::function(|_| 1.0)]);
        let job = sim.call(&".".repeat(5000), false, false);
        assert_eq!((run_with_deaths(&mut sim, code, |batch| batch.len() > 20).len(), sim.error(job)), (1, None));
    }
}

#[test]
fn a_function_whose_callers_all_give_up_is_probed_and_found_to_hang() {
    let mut device = Device::function(|_| 1e9);
    device.profile.restart_time = Some(ms(100.0));
    let mut sim = Sim::with_rules([device], None, true);
    for _ in 0..3 {
        let job = sim.call(".", false, false);
        sim.run_for(ms(1e3));
        sim.cancel(job);
        sim.run_for(ms(1e3));
    }
    assert!(sim.is_healthy(FUNCTION));
    sim.run_for(ms(30e3));
    assert!(!sim.is_healthy(FUNCTION));
}

#[test]
fn a_device_that_warms_up_and_then_dies_on_everything_stops_blaming_items() {
    let mut sim = Sim::new([Device::cpu()]);
    let mut fail_one = || {
        let job = sim.submit(&[10]);
        while !sim.ended.contains_key(&job) {
            sim.run_for(ms(0.1));
            sim.kill(0);
            sim.bring_up(0);
        }
        (sim.error(job).unwrap().0, sim.is_healthy(0))
    };
    assert_eq!([(); 5].map(|()| fail_one()), [(Code::ProcessorCrashed, true); 5]);
    assert_eq!(fail_one(), (Code::Unavailable, false));
    sim.submit(&[10]);
    sim.run_until_idle();
    assert!(sim.is_healthy(0));
}

#[test]
fn a_function_that_has_never_worked_is_unready_for_a_while_after_each_failure() {
    let mut sim = Sim::new([Device::function(|_| 1.0)]);
    sim.devices[0].broken = true;
    for _ in 0..5 {
        sim.call(".", false, false);
        sim.run_until_idle();
    }
    assert!(!sim.is_healthy(FUNCTION));
    sim.run_for(ms(11e3));
    assert!(sim.is_healthy(FUNCTION));
}
