//! The two ends of what bench/segments measures.
//!
//!     segments echo SOCKET
//!     segments calls SOCKET SECONDS PAUSE_US ROUTING BYTES
//!     segments sections SOCKET SECONDS PAUSE_US ROUTING BYTES FORM WORK HANDLES
//!
//! The last two warm up, measure, and print wall-clock and CPU microseconds a step and the number of
//! steps. After each of the two they print a line and wait for one, while the server's CPU is read.

use std::error::Error;
use std::path::Path;
use std::time::{Duration, Instant};

use channel::{Line, Route, unix};
use notation::Size;
use phoenix_segment::{Options, PAGE, Routing, Segment};
use rustix::time::{ClockId, clock_gettime};

type Done = Result<(), Box<dyn Error>>;

const LIMIT: Size = Size::mib(1);

fn main() -> Done {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let words: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let [task, socket, seconds, pause, routing, size, ref rest @ ..] = words[..] else {
        return match words[..] {
            ["echo", socket] => echo(Path::new(socket)),
            _ => Err("bench/segments runs this".into()),
        };
    };
    let (routing, size): (Routing, usize) = (routing.parse()?, size.parse()?);
    let pace = (Duration::from_secs_f64(seconds.parse()?), Duration::from_micros(pause.parse()?));
    let ("sections", &[form, work, handles]) = (task, rest) else {
        let mut line = Line::new(unix::connect(Path::new(socket), Duration::from_secs(5))?, LIMIT)?;
        return measure(pace, 50, |_| {
            let reply = line.call(routing.route(Route::Socket), &size.to_ne_bytes(), None)?;
            if reply.len() == size { Ok(()) } else { Err("a wrong reply".into()) }
        });
    };
    let name = std::process::id().to_string();
    let options = Options { form: form.parse()?, routing, ..Options::new(socket, name, size) };
    let open = |_| Segment::open(options.clone());
    let mut handles = (0..handles.parse()?).map(open).collect::<Result<Vec<_>, _>>()?;
    // Both slots of each page, and each handle's copy, get their memory before the clock starts.
    for handle in &mut handles {
        for byte in [1, 2] {
            let mut held = handle.lock()?;
            held.write(0, &vec![byte; size])?;
            held.unlock()?;
        }
    }
    let (count, pages, length) = (handles.len(), size.div_ceil(PAGE), size.min(PAGE));
    measure(pace, 8, |step| {
        let (mut held, byte) = (handles[step % count].lock()?, step.to_le_bytes()[0] | 4);
        // The stride is a prime, so that all pages are visited and none twice in a row.
        let offset = (step * 7919 % pages * PAGE).min(size - length);
        match work {
            "offset" => held.write(offset, &[byte; PAGE][..length])?,
            "mapped" => held.map()?[offset] ^= 1,
            "all" => held.map()?.iter_mut().step_by(PAGE).for_each(|byte| *byte ^= 1),
            _ => drop(held.map()?),
        }
        Ok(held.unlock()?)
    })
}

/// Answers each call with as many bytes as it asks for, as in the paper's figure 6.
fn echo(socket: &Path) -> Done {
    let bytes = vec![7; LIMIT.as_usize()];
    for stream in unix::listen(socket)?.incoming() {
        let mut line = Line::new(stream?, LIMIT)?;
        while let Ok(request) = line.receive(None) {
            line.reply(&bytes[..usize::from_ne_bytes((*request).try_into()?)])?;
        }
    }
    Ok(())
}

/// Pauses count toward CPU time, but not toward wall-clock time.
fn measure(pace: (Duration, Duration), warm: usize, mut step: impl FnMut(usize) -> Done) -> Done {
    let (length, pause) = pace;
    (0..warm).try_for_each(&mut step)?;
    report("warm")?;
    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let (started, cpu_before, mut paused, mut steps) = (Instant::now(), cpu()?, Duration::ZERO, 0);
    while started.elapsed() < length {
        step(warm + steps)?;
        steps += 1;
        if !pause.is_zero() {
            let before = Instant::now();
            std::thread::sleep(pause);
            paused += before.elapsed();
        }
    }
    let each = |time: Duration| time.as_secs_f64() * 1e6 / steps as f64;
    report(&format!("{} {} {steps}", each(started.elapsed() - paused), each(cpu()? - cpu_before)))
}

fn report(line: &str) -> Done {
    println!("{line}");
    Ok(std::io::stdin().read_line(&mut String::new()).map(drop)?)
}
