//! Runs an agent's JavaScript in QuickJS: a thread and an engine for each run.
//!
//! The engine is built without its standard library for files and processes, and has no module
//! loader. All that a script can reach is what `prelude.js` is handed. A script can replace what
//! the prelude relies on, so nothing that it sends is trusted.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;
use std::{io, thread};

use parking_lot::Mutex;
use rquickjs::context::EvalOptions;
use rquickjs::{CatchResultExt, CaughtError, Context, Ctx, Exception, Function, Runtime};
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::config::Scripts;
use crate::wire::json;

/// Dropping it stops the script.
pub struct Script {
    pub calls: mpsc::UnboundedReceiver<Call>,
    /// Takes a call's id and its JSON-RPC response.
    pub answers: mpsc::Sender<(u32, String)>,
    pub ending: oneshot::Receiver<Ending>,
    console: Arc<Mutex<String>>,
    _stop: DropGuard,
}

pub struct Call {
    pub id: u32,
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// The return value as JSON text, or what went wrong.
pub type Ending = Result<String, String>;

impl Script {
    /// `place` is held until the thread ends.
    pub fn start(code: String, limits: Scripts, place: OwnedSemaphorePermit) -> io::Result<Self> {
        let ((call_sender, calls), (answers, answer_receiver)) =
            (mpsc::unbounded_channel(), mpsc::channel(1));
        let ((ended, ending), stop, console) =
            (oneshot::channel(), CancellationToken::new(), Arc::default());
        let host = Host {
            limits,
            calls: call_sender,
            console: Arc::clone(&console),
            stop: stop.clone(),
        };
        thread::Builder::new()
            .name("script".into())
            .stack_size(16 * STACK)
            .spawn(move || {
                // On Linux this is the thread's own priority, so workers come first.
                #[cfg(target_os = "linux")]
                let _ = rustix::process::nice(19);
                let ending = host.run(&code, answer_receiver);
                drop(place);
                let _ = ended.send(ending);
            })?;
        Ok(Self {
            calls,
            answers,
            ending,
            console,
            _stop: stop.drop_guard(),
        })
    }

    /// What it has logged so far.
    pub fn console(&self) -> String {
        self.console.lock().clone()
    }
}

struct Host {
    limits: Scripts,
    calls: mpsc::UnboundedSender<Call>,
    console: Arc<Mutex<String>>,
    stop: CancellationToken,
}

impl Host {
    fn run(self, code: &str, mut answers: mpsc::Receiver<(u32, String)>) -> Ending {
        let (runtime, stop) = (
            Runtime::new().map_err(|error| error.to_string())?,
            self.stop.clone(),
        );
        runtime.set_memory_limit(self.limits.memory);
        runtime.set_max_stack_size(STACK);
        runtime.set_interrupt_handler(Some(Box::new(move || stop.is_cancelled())));
        let context = Context::full(&runtime).map_err(|error| error.to_string())?;
        let (ending, sent) = (Rc::new(RefCell::new(None)), Rc::new(Cell::new((0, 0))));
        context.with(|ctx| {
            let settle = self
                .launch(&ctx, code, &ending, &sent)
                .catch(&ctx)
                .map_err(|error| self.explain(error))?;
            for answered in 0.. {
                while !self.stop.is_cancelled() && ctx.drain_jobs().is_err() {}
                if let Some(ending) = ending.take() {
                    return ending;
                }
                if answered == sent.get().0 {
                    break;
                }
                let answer = answers.blocking_recv().ok_or("The script was stopped")?;
                settle
                    .call::<_, ()>(answer)
                    .catch(&ctx)
                    .map_err(|error| self.explain(error))?;
            }
            Err(
                "The script waits for something that will never happen, or has run out of memory"
                    .into(),
            )
        })
    }

    /// Starts the script, and returns the function that gives it an answer. `sent` counts its calls
    /// and their bytes.
    fn launch<'js>(
        &self,
        ctx: &Ctx<'js>,
        code: &str,
        ending: &Rc<RefCell<Option<Ending>>>,
        sent: &Rc<Cell<(u32, usize)>>,
    ) -> rquickjs::Result<Function<'js>> {
        let (limits, calls, sent) = (self.limits, self.calls.clone(), sent.clone());
        let send = move |ctx: Ctx<'js>, name: String, arguments: String| {
            let (id, bytes) = (sent.get().0, sent.get().1 + name.len() + arguments.len());
            let fault = match () {
                _ if id == limits.calls => format!("A script may make {id} calls at most"),
                _ if bytes > limits.memory => {
                    "The arguments of a script's calls may not be larger than its memory".into()
                }
                _ if !arguments.starts_with('{') || !json::is_valid(&arguments) => {
                    "The arguments must be an object".into()
                }
                _ => {
                    sent.set((id + 1, bytes));
                    let _ = calls.send(Call {
                        id,
                        name,
                        arguments,
                    });
                    return Ok(id);
                }
            };
            Err(Exception::throw_message(&ctx, &fault))
        };
        let console = self.console.clone();
        let print = move |line: String| {
            let mut console = console.lock();
            if let Some(room) = limits.output.checked_sub(console.len()) {
                console.push_str(&line[..line.floor_char_boundary(room)]);
                console.push_str(if line.len() >= room {
                    "\n[The rest was cut.]"
                } else {
                    "\n"
                });
            }
        };
        let ending = ending.clone();
        let finish = move |is_return: bool, text: String, stack: String| {
            ending.replace(Some(match is_return {
                true if text.len() > limits.output => Err(format!(
                    "The return value has {} bytes, and may have {}; return less",
                    text.len(),
                    limits.output
                )),
                true if json::is_valid(&text) => Ok(text),
                true => Err("The return value is not JSON".into()),
                false => Err(describe(&text, &stack, limits)),
            }));
        };
        let mut options = EvalOptions::default();
        (options.strict, options.filename) = (false, Some(FILE.into()));
        let prelude: Function<'_> = ctx.eval(include_str!("prelude.js"))?;
        // On the script's first line, so that its lines keep their numbers.
        let main: rquickjs::Value<'_> =
            ctx.eval_with_options(format!("(async function () {{ {code}\n}})"), options)?;
        prelude.call((
            main,
            Function::new(ctx.clone(), send)?,
            Function::new(ctx.clone(), print)?,
            Function::new(ctx.clone(), finish)?,
        ))
    }

    fn explain(&self, error: CaughtError<'_>) -> String {
        match error {
            CaughtError::Exception(error) => {
                let name: String = error.get("name").unwrap_or_default();
                describe(
                    &format!("{name}: {}", error.message().unwrap_or_default()),
                    &error.stack().unwrap_or_default(),
                    self.limits,
                )
            }
            // With no memory left for an error, the engine throws null.
            CaughtError::Value(_) => describe("null", "", self.limits),
            CaughtError::Error(error) => error.to_string(),
        }
    }
}

fn describe(error: &str, stack: &str, limits: Scripts) -> String {
    let line = stack
        .split_once(&format!("{FILE}:"))
        .and_then(|(_, rest)| rest.split(|letter: char| !letter.is_ascii_digit()).next());
    let text = match error {
        "null" | "InternalError: out of memory" => format!(
            "The script ran out of memory, of which it has {} MiB",
            limits.memory >> 20
        ),
        _ => error[..error.floor_char_boundary(limits.output)].to_owned(),
    };
    line.map_or(text.clone(), |line| format!("{text} (line {line})"))
}

const FILE: &str = "<script>";
const STACK: usize = 1024 * 1024;
