from specaudit.graph.dependencies import work_done as work_done
